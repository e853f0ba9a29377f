"""What is made of chat templates' habits: reasoning blocks, dates, turns left out and tokens that join two sides."""

import datetime
import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from num2words import num2words
from tokenizers import Tokenizer

import patchweave
from checkpoints import CHATML, byte_tokenizer, chatml, checkpoint, each_part, piece_tokenizer
from patchweave.build.planning import Tokeniser
from patchweave.errors import SampleError
from patchweave.plan.profile import spelling_of
from patchweave.samples import Sample, Text, Turn
from patchweave.sequence.text import TextEncoder
from patchweave.sequence.vocabulary import vocabulary_of
from support import built, write_lines

PLAIN = chatml("{{ m.content }}")
CALL = {"tool_calls": [{"type": "function", "function": {"name": "zoom", "arguments": {"factor": 2}}}]}


def saved(folder, template, make=byte_tokenizer, **named):
    tokenizer = make([*CHATML, "<|box_start|>"], eos_token="<|im_end|>", **named)
    tokenizer.add_tokens(["<|user|>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return {"tokenizer": folder}


def rendered(turns, generation_prompt=False, tools=None, **settings):
    """The conversation's tokens, and those of them that bear loss. A turn is a role, a text and its other fields."""
    profile = patchweave.profile(**settings)
    vocabulary, parts = vocabulary_of(profile), tuple(Text(turn[1]) for turn in turns if turn[1])
    own = (Turn(role, bool(text), role == "assistant", json.dumps(dict(*more))) for role, text, *more in turns)
    sample = Sample("a", "a", parts, turns=tuple(own), tools_json=json.dumps(tools))
    text = Tokeniser(vocabulary, generation_prompt)(sample, parts, profile, [])
    tokens = list(map(Tokenizer.from_str(vocabulary.tokenizer_json).id_to_token, text.ids))
    tokens = [token.replace("Ġ", " ").replace("Ċ", "\n") for token in tokens]
    return tokens, [token for token, loss in zip(tokens, text.loss, strict=True) if loss], text.note


@pytest.mark.parametrize(
    ("answer", "with_loss"),
    [
        ("Red.", "Red."),
        ("<think>\nHm.\n</think>\n\nRed.", "<think>\nHm.\n</think>\n\nRed."),
        ("<think>Hm.</think>Red.", "<think>\nHm.\n</think>\n\nRed."),
    ],
)
def test_reasoning_bears_loss_where_the_template_shows_it(answer, with_loss):
    turns = [("user", "a"), ("assistant", answer), ("user", "b"), ("assistant", answer)]
    tokens, loss, _ = rendered(turns, model=checkpoint("qwen3.5"))
    assert "".join(loss) == f"Red.<|im_end|>{with_loss}<|im_end|>" and tokens.count("<think>") == 1


def test_a_token_that_holds_any_of_the_answer_bears_loss(tmp_path):
    settings = saved(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}<|im_end|>")
    assert rendered([("user", " Wh"), ("assistant", "at is re"), ("user", "d")], **settings)[1] == [
        " What",
        " is",
        " red",
    ]


def test_the_generation_prompt_ends_the_conversation_without_loss(tmp_path):
    tokens, loss, _ = rendered([("user", "a")], generation_prompt=True, **saved(tmp_path, PLAIN))
    assert "".join(tokens) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n" and not loss


@pytest.mark.parametrize(
    ("template", "turns", "named"),
    [
        (chatml("{{ m.content if m.role != 'system' }}"), [("system", "a"), ("user", "b")], r"turn 1 \(system\)"),
        (PLAIN, [("user", "a"), ("assistant", "I zoom.", CALL)], "a tool call of turn 2"),
        (chatml("{{ m.tool_calls or m.content }}"), [("user", "a"), ("assistant", "Wait.", CALL)], "out turn 2"),
    ],
)
def test_what_the_template_leaves_out_rejects_the_sample(template, turns, named, tmp_path):
    with pytest.raises(SampleError, match=named):
        rendered(turns, **saved(tmp_path, template))


def test_an_empty_turn_may_be_left_out_and_unshown_tools_are_noted(tmp_path):
    settings = saved(tmp_path, PLAIN.replace("in messages", "in messages if m.content"))
    turns = [("system", ""), ("user", "a"), ("assistant", ""), ("user", "b"), ("assistant", "c")]
    _, loss, note = rendered(turns, tools=[{"name": "zoom"}], **settings)
    assert loss == ["c", "<|im_end|>"] and "tools" in note


def test_a_system_prompt_may_be_moved(tmp_path):
    moved = "{{ messages[0].content if loop.revindex == 2 }}{{ m.content }}"
    settings = saved(tmp_path, chatml(moved).replace("in messages", "in messages[1:]"))
    turns = [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "a"), ("assistant", "c")]
    assert "".join(rendered(turns, **settings)[1]) == "b<|im_end|>c<|im_end|>"


def test_added_tokens_are_users_to_write_unless_they_give_structure(tmp_path):
    settings = saved(tmp_path, chatml("{{ '<|user|>' if m.role == 'user' }}{{ m.content }}"))
    answer = "<|box_start|><|user|><|im_start|><|endoftext|><image>"
    _, loss, _ = rendered([("user", "a"), ("assistant", answer)], **settings)
    assert "".join(loss) == answer + "<|im_end|>"
    assert [token for token in loss if token[0] == "<" and token[-1] == ">"] == ["<|box_start|>", "<|im_end|>"]


def test_the_processors_template_wins_wherever_it_is(tmp_path):
    settings = saved(tmp_path, "jinja" + PLAIN)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "tokenizer" + PLAIN}))
    for name in ("chat_template.json", "processor_config.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name + PLAIN}))
    for name, start in [(n, n) for n in ("processor_config.json", "chat_template.json")] + [
        ("chat_template.jinja", "jinja")
    ]:
        assert "".join(rendered([("user", "a")], **settings)[0]).startswith(start)
        (tmp_path / name).unlink()
    assert "".join(rendered([("user", "a")], **settings)[0]).startswith("tokenizer")


def test_the_date_is_that_of_the_first_build(tmp_path, monkeypatch):
    class LongAgo(datetime.date):
        @classmethod
        def today(cls):
            return cls(2020, 2, 29)

    settings = saved(tmp_path / "tokenizer", "{{ strftime_now('%d.%m.%Y') }}" + PLAIN) | {"store": "patches"}
    records = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": c}]} for c in "bc"]
    with monkeypatch.context() as patch:
        patch.setattr(datetime, "date", LongAgo)
        built(write_lines(tmp_path / "a.jsonl", records[:1]), tmp_path / "out", **settings)
    dataset = built(write_lines(tmp_path / "a.jsonl", records), tmp_path / "out", **settings)
    starts = ["".join(map(dataset.tokenizer.id_to_token, sample.input_ids))[:10] for sample in dataset]
    assert starts == ["29.02.2020"] * 2 and dataset.manifest.template_date == "2020-02-29"


@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])
def test_a_long_text_has_the_ids_of_the_whole(make, tmp_path):
    vocabulary = vocabulary_of(patchweave.profile(**saved(tmp_path, None, make, bos_token="<|im_start|>")))
    text = "What is it?  日本語\n\n\n" * 8000 + "\n" * 140_001 + "語" * 140_000 + " red."
    expected = Tokenizer.from_str(vocabulary.tokenizer_json).encode(text, add_special_tokens=False).ids
    assert list(TextEncoder(vocabulary).ids_of(text)) == expected


@given(st.integers(1, 3000))
def test_smolvlm2_writes_the_number_of_frames_as_its_processor_does(count):
    profile = patchweave.profile("smolvlm2", fps="all")
    plan = profile.video(width=8, height=8, frame_count=1, frame_rate=1)
    plan = replace(plan, frame_indices=(0,) * count, frame_seconds=(0,) * count)
    assert f" series of {num2words(count)} frames " in spelling_of(profile, plan).body[0]


@pytest.mark.parametrize("name", ["GPT2", "Qwen2", "Qwen3_5", "Llama", "Gemma"])
def test_text_is_split_as_each_tokenizer_class_splits_it(name, tmp_path):
    make = piece_tokenizer if name in ("Llama", "Gemma") else byte_tokenizer
    profile = patchweave.profile(**saved(tmp_path, None, make, bos_token="<|im_start|>"))
    encoder = TextEncoder(vocabulary_of(replace(profile, tokenizer_class=f"{name}TokenizerFast")))
    reference = getattr(transformers, f"{name}Tokenizer").from_pretrained(tmp_path)
    for text in ("What is it?\n\nIt's  red: 12 345", " See:< e\u0301 हिन्दी \n"):
        assert list(encoder.ids_of(text)) == reference.encode(text, add_special_tokens=False)


def test_a_call_without_text_is_an_empty_turn_to_a_multimodal_template(tmp_path):
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + each_part("'<image>'") + "{% endif %}"
    calls = "{% for call in m.tool_calls %}{{ ';' if m.content }}{{ call.function.name }}{% endfor %}"
    turns = [("user", "a"), ("assistant", "", CALL), ("tool", "b"), ("assistant", "c", CALL)]
    _, loss, _ = rendered(turns, **saved(tmp_path, chatml(content + calls)))
    assert "".join(loss) == "zoom<|im_end|>c;zoom<|im_end|>"
