"""The model with ``model.attn_res=false``."""

import pytest
import torch

from k3train import load_config, save_model
from k3train.config.flops import parameters
from k3train.config.pipeline_split import incoming_residuals
from k3train.kernels.documents import Documents
from tests.support.numerics import error, new_model

SIZES = ["model.num_hidden_layers=3", "model.attn_res_block_size=2", "model.num_nextn_predict_layers=1"]
PLAIN = "model.attn_res=false"


def test_it_is_attnres_with_equal_weights():
    """Zero queries give the mean of the blocks, which the norm after it cannot tell from their sum."""

    def outputs(*settings):
        model = new_model(*SIZES, "model.rms_norm_eps=1e-20", *settings)
        ids = torch.arange(24)[None]
        documents = Documents.from_cu_seqlens(None, 1, 24, ids.device)
        blocks = model.run_layers((model.embed_tokens(ids),), documents)
        feature, hidden = model.readout(blocks)
        both = torch.cat([hidden, model.mtp(feature, blocks[0].roll(-1, 1), documents)[1]])
        model.lm_head(both).square().sum().backward()
        return both, model.embed_tokens.weight.grad

    for plain, mixed in zip(outputs(PLAIN), outputs(), strict=True):
        assert error(plain, mixed) < 1e-4


def test_it_has_no_parameters_of_attnres_and_they_are_not_counted():
    model = new_model(*SIZES, PLAIN)
    counts = parameters(model.config)
    assert not [name for name in model.state_dict() if "_res_" in name]
    assert counts.total + counts.mtp == sum(tensor.numel() for tensor in model.state_dict().values())


@pytest.mark.parametrize(("mtp", "sent"), [(0, [range(1)] * 3), (1, [range(2), range(1, 2), range(1, 2)])])
def test_a_stage_is_sent_the_stream_and_the_embeddings_only_for_mtp(mtp, sent):
    model = load_config("tiny", [PLAIN, f"model.num_nextn_predict_layers={mtp}"]).model
    stages = [range(start, start + 2) for start in range(0, 8, 2)]
    assert [incoming_residuals(stages, stage, 2, model) for stage in (1, 2, 3)] == sent


def test_an_export_and_a_draft_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"attn_res=false cannot be exported"):
        save_model(new_model(*SIZES, PLAIN), tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"draft.tune=true needs model.attn_res=true"):
        load_config("tiny", [PLAIN, "draft.tune=true"])
