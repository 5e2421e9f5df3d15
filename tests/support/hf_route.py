"""Scores an export by lm-evaluation-harness's own ``hf`` model, and prints the scores and each document's answers.

transformers has no K3, so the export's logits come from `k3train.load_model`. The tokenizer, the chat template,
truncation, batching, `generate` and its stopping are those of transformers and the harness.

Usage: ``python -m tests.support.hf_route EXPORT TASK_FOLDER``, with a JSON list of the cases as its input.
"""

import json
import sys
from pathlib import Path

import lm_eval
import torch
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers.modeling_outputs import CausalLMOutput

import k3train


class Exported(transformers.PreTrainedModel, transformers.GenerationMixin):
    def __init__(self, folder):
        sizes = json.loads(Path(folder, "config.json").read_text())
        sizes = sizes.get("text_config", sizes)
        keys = ("vocab_size", "max_position_embeddings", "num_hidden_layers")
        super().__init__(transformers.PretrainedConfig(**{key: sizes[key] for key in keys}))
        self.k3 = k3train.load_model(folder, dtype=torch.float32)
        self.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    def generate(self, **options):
        return super().generate(**options | {"use_cache": False})

    def forward(self, input_ids, attention_mask=None, **_):
        return CausalLMOutput(logits=self.k3(input_ids))


def main(export, task_folder):
    model = Exported(export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    found = []
    for case in json.load(sys.stdin):
        scored = HFLM(model, backend="causal", tokenizer=tokenizer, max_length=case.pop("max_length", None))
        tasks = TaskManager(include_path=task_folder, include_defaults=False)
        results = lm_eval.simple_evaluate(scored, task_manager=tasks, **case)
        answers = {task: [sample["resps"] for sample in samples] for task, samples in results["samples"].items()}
        found.append({"results": results["results"], "answers": answers})
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
