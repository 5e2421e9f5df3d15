"""The names that public datasets and chat APIs give to the parts of a record. docs/chat.md lists them for users.

To read another dialect, add its names here. Field names match whatever their case, spaces and underscores. Where a
record has several names of one tuple, the first counts.
"""

from __future__ import annotations

from enum import Enum

# Fields of a record.
MESSAGE_FIELDS = ("messages", "conversations", "conversation", "contents")
PROMPT_FIELDS = ("prompt", "question", "problem", "query", "instruction", "input", "inputs")
REPLY_FIELDS = ("chosen", "completion", "response", "output", "solution", "answer", "target", "targets")
# If the messages already have replies, these more likely hold a reference answer than one more reply.
REFERENCE_FIELDS = ("solution", "answer", "target", "targets")
HISTORY_FIELDS = ("history",)
SYSTEM_FIELDS = ("system", "system_prompt", "system_instruction", "chat_template_kwargs.custom_instructions")
RECORD_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "rationale", "cot", "complex_cot")
# Whether a conversation is a good example, as in KTO datasets. One that is marked false is left out.
PREFERENCE_FIELDS = ("label", "kto_tag", "desirable")
TOOL_FIELDS = ("tools", "functions")
EFFORT_FIELDS = ("thinking_effort", "reasoning_effort")
THINKING_SWITCHES = ("enable_thinking", "thinking", "reasoning")
OPTION_FIELDS = ("tool_choice", "response_format", "chat_template_kwargs")
IMAGE_FIELDS = ("image", "images")
VIDEO_FIELDS = ("video", "videos")
# Every context field of a record is put before its question, and every input field after it.
CONTEXT_FIELDS = ("instruction", "context", "passage", "article", "story", "paragraph", "body", "table_title", "table")
INPUT_FIELDS = ("input",)
CHOICE_FIELDS = ("choices", "options", "answer_choices", "endings")
# Beside token ids: 1 for each token that the loss covers.
TOKEN_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask", "label_mask", "response_mask")
TOKEN_FIELDS = ("labels", "attention_mask", "mask", *TOKEN_MASK_FIELDS)

# Fields of a record, a message or a part of a message's content. With 0 or false, the loss leaves it out.
MASK_FIELDS = (
    *("weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale"),
    *("train", "training", "trainable", "loss"),
)
# Like `MASK_FIELDS`, but 1 or true keeps it out of the loss.
INVERTED_MASK_FIELDS = ("masked",)

# All fields of a record that can have an effect, apart from its text and its media.
RECORD_FIELDS = (
    *("texts", "content", *MESSAGE_FIELDS, *PROMPT_FIELDS, *REPLY_FIELDS, *HISTORY_FIELDS, *SYSTEM_FIELDS),
    *(*RECORD_THINKING_FIELDS, *PREFERENCE_FIELDS, *TOOL_FIELDS, *EFFORT_FIELDS, *THINKING_SWITCHES, *OPTION_FIELDS),
    *(*CONTEXT_FIELDS, *CHOICE_FIELDS, *"ABCDEFGHIJ", *TOKEN_FIELDS, *MASK_FIELDS, *INVERTED_MASK_FIELDS),
)

# Fields of a message, a part or a call.
ROLE_FIELDS = ("role", "from", "speaker", "author")
CONTENT_FIELDS = ("content", "value", "parts", "refusal", "text")
NAME_FIELDS = ("tool", "name", "tool_name")
THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking", "thought", "reasoning_details")
CALL_FIELDS = ("tool_calls", "function_call")
ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")
CALL_ID_FIELDS = ("tool_call_id", "call_id", "tool_use_id")
TEXT_FIELDS = ("text", "refusal", "content", "value")
THOUGHT_TEXT_FIELDS = ("thinking", "reasoning", "reasoning_text", "text", "content", "value", "summary")
RESULT_FIELDS = ("content", "output", "result", "response", "value", "text")
SOURCE_FIELDS = ("image", "image_url", "video", "video_url", "frames", "source", "inline_data", "path", "url", "value")
SCHEMA_FIELDS = ("input_schema", "inputSchema")

# Two roles exist only while a conversation is read. A CALLING message joins the reply before it, and a
# THINKING message joins the reply after it.
CALLING = "function_call"
THINKING = "thinking"
REPLY_ROLES = ("assistant", CALLING, THINKING)
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
    **dict.fromkeys((CALLING, "tool_call"), CALLING),
    **dict.fromkeys((THINKING, "reasoning", "thought"), THINKING),
}
# An assistant message with this ``channel`` is thinking, as in OpenAI's Harmony format.
THINKING_CHANNEL = "analysis"
# Maps each thinking effort to one of K3's three levels. The other names are those of OpenAI's API.
EFFORTS = {"low": "low", "high": "high", "max": "max", "minimal": "low", "medium": "high", "xhigh": "max"}
TOOL_CHOICES = {
    **dict.fromkeys(("required", "any", "function", "tool"), "required"),
    "none": "none",
    "auto": None,
}


class PartKind(Enum):
    """What a typed part of a message's content holds."""

    TEXT = "text"
    IMAGE = "image"
    VIDEO = "video"
    THINKING = "thinking"
    CALL = "call"
    RESULT = "result"
    ENCRYPTED = "encrypted"  # Thinking that its server did not disclose.


PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), PartKind.TEXT),
    **dict.fromkeys(("image", "image_url", "input_image"), PartKind.IMAGE),
    **dict.fromkeys(("video", "video_url", "input_video"), PartKind.VIDEO),
    **dict.fromkeys(("thinking", "reasoning", "reasoning_text", "thought", "think"), PartKind.THINKING),
    **dict.fromkeys(("tool_call", "tool-call", "tool_use", "function_call", "function"), PartKind.CALL),
    **dict.fromkeys(("tool_result", "tool-result", "tool_response", "function_call_output"), PartKind.RESULT),
    "redacted_thinking": PartKind.ENCRYPTED,
}
# A part with no type is known by the field that holds its body.
PART_BODIES = {
    **dict.fromkeys(("function_call", "tool_use"), PartKind.CALL),
    **dict.fromkeys(("function_response", "tool_result"), PartKind.RESULT),
    **dict.fromkeys(("thinking", "reasoning_content"), PartKind.THINKING),
    **dict.fromkeys(("image", "image_url", "inline_data", "path", "url"), PartKind.IMAGE),
    **dict.fromkeys(("video", "video_url", "frames"), PartKind.VIDEO),
    **dict.fromkeys(TEXT_FIELDS, PartKind.TEXT),
}
# OpenAI's Responses API lists such parts among the messages, with no role.
ROLES_OF_PARTS = {PartKind.CALL: CALLING, PartKind.RESULT: "tool", PartKind.THINKING: THINKING}
