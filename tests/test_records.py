"""What each spelling of a record means, in every container, and what becomes of the fields that no reader takes."""

import base64
import csv
import io
import json
import os
import re
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import patchweave
from patchweave.sources.blobs import content_hash, open_blob
from reading import line_of, lines_in, read, tar_of
from support import CHAT, ROOT, SMALL, built, flat, write_lines

ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT_LINE = "user: [a.png]Q | assistant!: A"
CALL = '{"type": "function", "function": {"name": "zoom", "arguments": {"by": 2}}}'
BARE_CALL = '{"name": "zoom", "arguments": {"by": 2}}'


def asks(content, **more):
    return {"messages": [{"role": "user", "content": content}, SAY]} | more


def says(**turn):
    return {"messages": [ASK, SAY | turn]}


def turns(*pairs, **more):
    return {"conversations": [{"from": role, "value": text} for role, text in pairs]} | more


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number, name in enumerate(("a.png", "b.png", "c.gif", "val/d.png")):
        flat(folder / name, "red", (8 + 30 * number, 8))
    for name in ("v.mp4", "w.mp4"):
        (folder / name).write_bytes(b"not decoded here")
    return folder


def one(files, record, **options):
    (sample,) = read(write_lines(files / "one.jsonl", [record]), **options)
    return sample


MEANINGS = [
    # Pairs
    ({"image": "a.png", "prompt": "Q", "completion": "A"}, CHAT_LINE),
    ({"image": "a.png", "Question": "Q", "Answer": "A"}, CHAT_LINE),
    ({"image": "a.png", "prompt": [ASK], "completion": "A"}, CHAT_LINE),
    ({"image": "a.png", "question": "Q", "answers": ["A", "A"]}, CHAT_LINE),
    ({"question": "Q", "answer": 0}, "user: Q | assistant!: 0"),
    ({"images": ["a.png"], "texts": [{"user": "Q", "assistant": "A"}]}, CHAT_LINE),
    ({"image": "a.png", "messages": [ASK], "response": "A"}, CHAT_LINE),
    ({"system": "S", "conversation": [{"human": "Q", "assistant": "A"}]}, "system: S | user: Q | assistant!: A"),
    ({"instruction": "Q", "context": "C", "response": "A"}, "user: Q\nC | assistant!: A"),
    (
        {"system_prompt": "S", "history": [["q", "a"]], "query": "Q", "response": "A", "images": ["a.png"]},
        "system: S | user: [a.png]q | assistant!: a | user: Q | assistant!: A",
    ),
    ({"image": "a.png", "prompt": "A caption"}, "[a.png]A caption"),
    # Where the picture is named
    (asks("<img>a.png</img>Q"), CHAT_LINE),
    (asks("<img>a.png</img>Q", image="a.png"), CHAT_LINE),
    (asks("<image>Q", image_path="a.png"), CHAT_LINE),
    (asks("<image>Q", image_url="https://example.org/a.png", file_name="a.png"), CHAT_LINE),
    (asks("Q", filename="a.png", url="https://example.org/page"), CHAT_LINE),
    (asks("<image>Q", images=[None, "a.png"], video={"bytes": None, "path": None}), CHAT_LINE),
    (asks([{"image": "a.png"}, {"text": "Q"}]), CHAT_LINE),
    (asks([{"image": "a.png", "text": "Q"}]), CHAT_LINE),
    (asks([{"type": "image", "image": "absent.png"}], images=["a.png"]), "user: [absent.png?] | assistant!: A"),
    (asks([{"type": "text", "text": "<image>Q"}], images=["a.png"]), CHAT_LINE),
    (asks([{"type": "image", "image": "old/a.png"}, "Q"], images=["a.png"]), CHAT_LINE),
    ({"messages": [ASK | {"images": ["a.png"]}, SAY]}, CHAT_LINE),
    (asks("Q<video>", video_path="v.mp4"), "user: Q{v.mp4} | assistant!: A"),
    (asks("Q<image>", video="v.mp4"), "user: Q{v.mp4} | assistant!: A"),
    (asks("Q<video>", video="v.mp4", image="a.png"), "user: [a.png]Q{v.mp4} | assistant!: A"),
    (asks("Q", video="v.mp4", image="a.png"), "user: {v.mp4}[a.png]Q | assistant!: A"),
    (
        asks([{"type": "image", "index": 1}, {"type": "image", "index": 0}], images=["a.png", "b.png"]),
        "user: [b.png][a.png] | assistant!: A",
    ),
    ({"image_2": "b.png", "image_1": "a.png", "image_3": None, "text": "T"}, "[b.png][a.png]T"),
    ({"video": "v.mp4", "image": "a.png", "url": "https://example.org/watch", "text": "T"}, "{v.mp4}[a.png]T"),
    ({"filepath": "val", "filename": "d.png", "sentences": [{"raw": "T"}]}, "[val/d.png]T"),
    ({"image": "a.png", "caption": "", "name": "not a caption"}, "[a.png]"),
    (asks({"type": ["image", "text"], "text": [None, "Q"]}, image="a.png"), CHAT_LINE),
    ({"image": "a.png", "caption": None, "text": "T"}, "[a.png]T"),
    ({"image": "a.png", "caption": '["kept", "as typed"]'}, '[a.png]["kept", "as typed"]'),
    # Loss and preferences
    *((says(**{flag: value}), "user: Q | assistant: A") for flag, value in (("loss", False), ("loss_weight", 0.0))),
    *((says(**flag), "user: Q | assistant!: A") for flag in ({"weight": 1.0}, {"loss": None}, {"masked": False})),
    (says() | {"label": True}, "user: Q | assistant!: A"),
    (says() | {"label": 3}, "user: Q | assistant!: A"),
    ({"image": "a.png", "prompt": "Q", "chosen": "A", "rejected": "B"}, CHAT_LINE),
    ({"image": "a.png", "prompt": "Q", "chosen": [ASK, SAY], "rejected": [ASK, SAY | {"content": "B"}]}, CHAT_LINE),
    (
        turns(("human", "q"), ("gpt", "a"), ("human", "Q"), chosen={"from": "gpt", "value": "A"}, rejected={}),
        "user: q | assistant!: a | user: Q | assistant!: A",
    ),
    ({"prompt": "Q", "completion": "A", "loss": False}, "user: Q | assistant: A"),
    ({"prompt": "Q", "completion": "A", "loss": 2.3}, "user: Q | assistant!: A"),
    # Time
    ({"video": "v.mp4", "timestamps": [[1, 2]], "caption": "T"}, "{v.mp4 1-2}T"),
    (asks("<video>", video="v.mp4", timestamps=[1, 2], clip="intro"), "user: {v.mp4} | assistant!: A"),
    *(
        (asks("<video>Q", video="v.mp4", **span), "user: {v.mp4 61.5-70}Q | assistant!: A")
        for span in (
            {"clip": [61.5, 70]},
            {"clip": {"start": 61.5, "end": "7E+01"}},
            {"video_start": 61.5, "video_end": 70},
            {"start_time": "00:01:01.5", "end_time": "70"},
        )
    ),
    ({"video": "v.mp4", "start_time": 2, "caption": "T"}, "{v.mp4 2-}T"),
    ({"image": "a.png", "start": "Monday", "caption": "T"}, "[a.png]T"),
    ({"video": "v.mp4", "start time": 137.7, "end time": 149.4, "caption": "T"}, "{v.mp4}T"),
    (asks([{"type": "video", "video_start": 1, "video_end": 2}], video="v.mp4"), "user: {v.mp4 1-2} | assistant!: A"),
    (asks("<video>", video=["b.png", "a.png"], sample_fps=0.5), "user: {b.png+a.png @0.5} | assistant!: A"),
    (asks("<video><video>", videos=["v.mp4", "c.gif"]), "user: {v.mp4}{c.gif} | assistant!: A"),
    ({"video": ["b.png", "a.png"], "caption": "T"}, "{b.png+a.png @1}T"),
    # Tools
    (
        turns(("human", "Q"), ("function_call", BARE_CALL), ("observation", "O"), ("gpt", "A")),
        f"user: Q | assistant!: {CALL} | tool: O | assistant!: A",
    ),
    (
        turns(("user", "Q"), ("assistant", "A"), *[("tool_call", BARE_CALL)] * 2, ("tool_response", {"ok": 1})),
        f'user: Q | assistant!: A{CALL}{CALL} | tool: {{"ok": 1}}',
    ),
    (says(content=None, function_call={"name": "zoom", "arguments": '{"by": 2}'}), f"user: Q | assistant!: {CALL}"),
    # Text that looks like a tag
    (turns(("human", "<image>Q"), ("gpt", "<image>A"), image="a.png"), "user: [a.png]Q | assistant!: <image>A"),
    (turns(("human", "Q"), ("gpt", "<image>A"), image="a.png"), "user: [a.png]Q | assistant!: <image>A"),
    (turns(("human", "Draw"), ("gpt", "<image>"), image="a.png"), "user: Draw | assistant!: [a.png]"),
    (asks("<image>Q<video>", image="a.png"), "user: [a.png]Q<video> | assistant!: A"),
    (asks("<video>Q<image>", video="v.mp4"), "user: {v.mp4}Q<image> | assistant!: A"),
    (asks("<img>a word</img><image>"), "user: <img>a word</img><image> | assistant!: A"),
    (says(content="<bbox>"), "user: Q | assistant!: <bbox>"),
]


@pytest.mark.parametrize(("record", "meaning"), MEANINGS)
def test_what_a_record_means(record, meaning, files):
    assert line_of(one(files, record)) == meaning


REFUSALS = [
    (says(weight=0.5), "messages.weight is 0.5"),
    (says(loss_weight=2), "messages.loss_weight is 2"),
    (says() | {"label": False}, "preference: one.jsonl:1: label is False"),
    ({"prompt": "Q", "completion": "A", "kto_tag": "false"}, "preference: one.jsonl:1: kto_tag"),
    (says() | {"label": 0}, "preference: .*--keep"),
    (says(content="<bbox>") | {"objects": {"bbox": [[1, 2]]}}, "objects"),
    (asks("<image>Q", scan="a.png"), "the field scan"),
    (asks("Q", meta={"source": "x"}, attachments=["absent.jpg"]), "the field attachments"),
    (asks("<image>Q", inputs={"photo": "a.png"}), "the field inputs"),
    ({"image": "a.png", "edited_image": "b.png", "caption": "T"}, "the field edited_image"),
    ({"image": "a.png", "caption": "T", "answer": "A"}, "answer is an answer"),
    ({"image": "a.png", "prompt": "Q", "completion": None}, "its answer has no value"),
    ({"question": "Q", "answers": ["A", "B"]}, "answers holds 2 different"),
    ({"question": "Q", "choices": ["cat", "dog"], "answer": 1}, "choices"),
    ({"image": "a.png", "prompt": "Q", "gpt4_response": "A"}, "gpt4_response is an answer"),
    (says(content=[{"type": "text", "text": "A", "train": False}]), "train"),
    ({"video": "v.mp4", "timestamps": [[0, 1], [1, 2]], "sentences": ["T", "U"]}, "timestamps"),
    (asks("<video>", video="v.mp4", clip="8-11"), "clip"),
    ({"chosen": "A", "rejected": "B"}, "chosen is an answer"),
    (asks("<image><image>", image="a.png"), r"2 image placeholder\(s\) in the text, but 1"),
    (asks("<img>a.png</img>", image="b.png"), "1 other image"),
    (asks("<video>", video="v.mp4", clip=[1, 2, 3]), "clip must be a start and an end"),
    (asks("<video>", video="v.mp4", start_frame=10), "start_frame"),
    (asks("<video>", video=["a.png", "b.png"], sample_fps=0), "sample_fps"),
    (turns(("human", "Q"), ("function_call", "zoom(2)")), "function_call turn holds malformed JSON"),
    (says(tool_calls=[{"function": {"name": "a", "arguments": "{"}}]), "arguments holds malformed JSON"),
    (asks([{"type": "input_audio"}]), "input_audio"),
]


@pytest.mark.parametrize(("record", "cause"), REFUSALS)
def test_a_field_that_cannot_be_honoured_is_named(record, cause, files):
    sample = one(files, record)
    assert sample.problem and re.search(cause, line_of(sample)), line_of(sample)


def test_notes_say_what_was_decided(files):
    assert "chosen" in one(files, says() | {"rejected_response": "B"}).note
    assert "<image> is kept as text" in one(files, asks("<image>Q")).note
    assert one(files, says(content="<video>")).note == ""


def test_flags_settle_what_a_rejection_asked_about(files):
    pair = {"image": "a.png", "edited_image": "b.png", "caption": "T"}
    assert line_of(one(files, pair, media_column="edited_image,image")) == "[b.png][a.png]T"
    assert line_of(one(files, pair, keep="edited_image")) == "[a.png]T"
    assert line_of(one(files, {"image": "a.png", "question": "Q", "answer": "A"}, text_column="answer")) == "[a.png]A"
    assert one(files, says() | {"label": 0}, keep="label").problem is None
    spans = [line_of(one(files, {"video": "v.mp4", "clip": clip}, keep="clip")) for clip in ([1, 2], [1, 2, 3])]
    assert spans == ["{v.mp4 1-2}", "{v.mp4}"]


def test_a_prompt_makes_pairs_conversations(files):
    pair = {"image": "a.png", "caption": "A"}
    assert line_of(one(files, pair, prompt="Q")) == CHAT_LINE and one(files, pair, prompt="Q").id == "a.png"
    assert line_of(one(files, pair, prompt="Q <image>?")) == "user: Q [a.png]? | assistant!: A"
    assert lines_in(files / "b.png", prompt="Q") == ["user: [b.png]Q"]
    assert line_of(one(files, says(), prompt="other")) == "user: Q | assistant!: A"
    assert line_of(one(files, {"parts": [{"text": "T"}, {"image": "a.png"}]}, prompt="Q")) == "T[a.png]"


def write_csv(path, records):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for record in records for name in record)))
        writer.writeheader()
        writer.writerows({n: json.dumps(v) if isinstance(v, list | dict) else v for n, v in r.items()} for r in records)
    return path


def test_lists_in_a_csv_cell_are_json_or_rejected_by_name(files):
    records = [
        {"image": "a.png", "captions": "['one', 'two']"},
        {"image": "['a.png', 'b.png']", "captions": "T"},
        {"messages": str([ASK, SAY])},
        {"prompt": str([ASK]), "completion": "A"},
        {"image": "a.png", "captions": "[sic] T [1]"},
        {"prompt": "Q", "completion": '[{"box": [1, 2]}]'},
    ]
    *refused, caption, boxes = lines_in(write_csv(files / "a.csv", records))
    assert [line.split()[2] for line in refused] == ["captions", "image", "messages", "prompt"]
    assert (caption, boxes) == ("[a.png][sic] T [1]", 'user: Q | assistant!: [{"box": [1, 2]}]')


def test_a_caption_of_several_lines_may_come_before_its_picture(files):
    assert lines_in(write_csv(files / "a.csv", [{"caption": "one\ntwo, three", "image": "a.png"}])) == [
        "[a.png]one\ntwo, three"
    ]


def test_kept_fields_have_their_types(files):
    record = {"image": "a.png", "Quality": 8, "info": {"by": "me", "n": 1}} | says(score=0.5)
    sample = one(files, record, keep="quality,info.by,messages.score,absent")
    assert sample.meta == {"quality": 8, "info.by": "me", "messages.score": [None, 0.5]}
    assert sample.unused_fields == ("info",)
    rows = [("8", "8", "TRUE", "007", "1984"), ("n/a", "0.5", "false", "12", "Dune")]
    names = ("count", "score", "fine", "code", "title")
    table = write_csv(files / "a.csv", [{"image": "a.png"} | dict(zip(names, row, strict=True)) for row in rows])
    assert repr([list(sample.meta.values()) for sample in read(table, keep=names)]) == repr(
        [[8, 8.0, True, "007", "1984"], [None, 0.5, False, "12", "Dune"]]
    )


def spellings(system, history, question, answer):
    """One conversation about a.png, in each dialect."""
    pairs = [*history, (question, answer)]
    first, last = pairs[0][0], pairs[-1]
    beside = {"system": system} if system else {}
    opening = [("system", system)] * bool(system)

    def flat_turns(user, assistant, shown):
        texts = [shown, *(text for pair in pairs for text in pair)]
        return [((user, assistant)[n % 2], text) for n, text in enumerate([texts[0], *texts[2:]])]

    def messages(shown, wrap=lambda text: text):
        listed = opening + flat_turns("user", "assistant", shown)
        return [{"role": role, "content": wrap(text) if isinstance(text, str) else text} for role, text in listed]

    def typed(image, key):
        return messages([image, {"type": "text", key: first}], lambda text: [{"type": "text", key: text}])

    untagged = messages(first)
    yield turns(*flat_turns("human", "gpt", f"<image>{first}"), image="a.png") | beside
    yield turns(*opening, *flat_turns("user", "assistant", f"<img>a.png</img>{first}"))
    yield {"file_name": "a.png", "messages": untagged}
    yield {"messages": typed({"type": "image"}, "text"), "images": ["a.png"]}
    yield {"messages": typed({"type": "image_url", "image_url": {"url": "a.png"}}, "text")}
    yield {"messages": typed({"type": "image", "value": "a.png"}, "value")}
    yield {"messages": messages([{"image": "a.png"}, {"text": first}], lambda text: [{"text": text}])}
    yield {"image_path": "a.png", "prompt": untagged[:-1], "completion": untagged[-1:], "label": True}
    yield {"images": ["a.png"], "messages": untagged[:-1], "chosen": untagged[-1], "rejected": SAY}
    yield {"images": ["a.png"], "texts": [{"user": user, "assistant": reply} for user, reply in pairs]} | beside
    for prompt, reply in (("query", "response"), ("instruction", "output"), ("question", "answer")):
        yield {"image": "a.png", "history": list(map(list, history)), prompt: last[0], reply: last[1]} | beside


def as_columns(record):
    """As `datasets` saves a Sequence of a dict."""
    is_structs = {
        name for name, value in record.items() if value and isinstance(value, list) and type(value[0]) is dict
    }
    return record | {name: {key: [one[key] for one in record[name]] for key in record[name][0]} for name in is_structs}


def write_parquet(path, records, json_typed=False):
    table = pa.Table.from_pylist(records)
    if json_typed:
        table = pa.table({name: pa.array([json.dumps(r[name]) for r in records], pa.json_()) for name in records[0]})
    pq.write_table(table, path)
    return path


def in_every_container(folder, record):
    picture = flat(folder / "described/a.png", "red").read_bytes()
    (folder / "a.png").write_bytes(picture)
    (folder / "a.json").write_text(json.dumps([record], indent=1))
    yield from (folder / "a.json", write_lines(folder / "a.jsonl", [record]))
    yield write_lines(folder / "described/metadata.jsonl", [record]).parent
    yield write_parquet(folder / "a.parquet", [record])
    yield write_parquet(folder / "columns.parquet", [as_columns(record)])
    yield write_parquet(folder / "json.parquet", [record], json_typed=True)
    yield write_csv(folder / "a.csv", [record])
    (folder / "packed").mkdir()
    yield tar_of(folder / "packed/a.tar", {"a.png": picture, "a.json": record})


WORDS = st.text(st.sampled_from("ab 1\"',;\\\n{[é日>"), min_size=1, max_size=8).filter(str.strip)


def test_every_spelling_in_every_container_gives_the_same_ids_and_loss(tmp_path_factory):
    sources = []

    @settings(max_examples=3)
    @given(st.none() | WORDS, st.lists(st.tuples(WORDS, WORDS), max_size=2), WORDS, WORDS)
    def write(system, history, question, answer):
        folders = (
            (tmp_path_factory.mktemp("spelt"), record) for record in spellings(system, history, question, answer)
        )
        sources.append([source for folder, record in folders for source in in_every_container(folder, record)])

    write()
    everything = [source for group in sources for source in group]
    samples = iter(built(everything, tmp_path_factory.mktemp("out"), **SMALL, tokenizer=CHAT, duplicate_ids="rename"))
    for group in sources:
        results = [
            (s.input_ids.tolist(), s.loss_mask.tolist(), len(s.media)) for _, s in zip(group, samples, strict=False)
        ]
        assert results == [results[0]] * 104 and any(results[0][1]) and results[0][2] == 1


def objects_in(value, path=""):
    """The record and the turns and parts in it, each with its dotted name. Tools and calls are passed on whole."""
    if isinstance(value, dict) and not isinstance(value.get("type"), list):
        yield path, value
        for name in value.keys() & {"messages", "conversations", "conversation", "content", "parts", "image_info"}:
            yield from objects_in(value[name], f"{path}{name}.")
    for entry in value if isinstance(value, list) else ():
        yield from objects_in(entry, path)


OTHER_FORMATS = [
    {"parts": [{"text": "T"}, {"video": "v.mp4", "start": 1}]},
    {"videoid": "v", "page_dir": "", "name": "T"},
    {"images": [None, "a.png"], "texts": ["T", None]},
    {"text_list": ["T"], "image_info": [{"image_name": "a.png", "matched_text_index": 0}]},
]


def test_a_stray_field_changes_nothing_and_is_in_the_summary(files, tmp_path):
    records, strays = [], Counter()

    @settings(max_examples=200)
    @given(
        st.sampled_from([record for record, _ in MEANINGS] + OTHER_FORMATS),
        st.from_regex(r"[xZ][a-z_ ]{0,5}\d", fullmatch=True),
        st.sampled_from([0, False, 2.5, "7", [], {"a": 1}]),
        st.data(),
    )
    def add_a_field(record, name, value, data):
        before, changed = one(files, record), json.loads(json.dumps(record))
        path, place = data.draw(st.sampled_from(sorted(objects_in(changed), key=lambda found: found[0])))
        place[name] = value
        assert line_of(one(files, changed)) == line_of(before)
        records.append(changed), strays.update([*before.unused_fields, path + name])

    add_a_field()
    summary = patchweave.build(write_lines(files / "strays.jsonl", records), tmp_path, **SMALL, tokenizer=CHAT)
    assert summary.unused_fields == strays


def test_fields_that_differ_only_in_case_are_not_both_taken_for_used(files):
    assert one(files, {"image": "a.png", "text": "T", "Text": "other"}).unused_fields == ("Text",)


def test_caption_files(files):
    clips = [{"id": n, "video_id": name, "start time": 9, "end time": 20, "split": "a"} for n, name in enumerate("vw")]
    sentences = [{"sen_id": n, "video_id": name, "caption": f"T{n}"} for n, name in enumerate("wvwx")]
    (files / "a.json").write_text(json.dumps({"info": {}, "sentences": sentences, "videos": clips}))
    *samples, stray = read(files / "a.json", keep="split")
    assert [(s.id, line_of(s)) for s in samples] == [("1", "{v.mp4}T1"), ("0", "{w.mp4}T0"), ("2", "{w.mp4}T2")]
    assert (samples[0].meta, samples[0].unused_fields) == ({"split": "a"}, ("start time", "end time"))
    assert "video_id 'x' is not among the videos" in line_of(stray)
    image = {"filepath": "val", "filename": "d.png", "sentences": [{"raw": "T", "tokens": ["t"]}, {"raw": "U"}]}
    (files / "a.json").write_text(json.dumps({"images": [image], "dataset": "coco"}))
    assert lines_in(files / "a.json") == ["[val/d.png]T", "[val/d.png]U"]


@pytest.fixture(scope="module")
def pictures():
    images = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue", "green")]
    return datasets.Dataset.from_dict({"image": images, "text": ["red", "blue", "green"]})


def colours_of(samples):
    found = []
    for sample in samples:
        with open_blob(sample.parts[0].blobs[0]) as file:
            found.append((Image.open(file).getpixel((0, 0)), sample.parts[1].text))
    return found


def test_a_folder_from_save_to_disk(pictures, tmp_path):
    datasets.DatasetDict(test=pictures.select([2]), train=pictures.select([0, 1])).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "leaves a cache file"})
    assert colours_of(read(tmp_path)) == [((0, 128, 0), "green"), ((255, 0, 0), "red"), ((0, 0, 255), "blue")]


def test_a_hub_repository_is_its_parquet_files(pictures, tmp_path):
    flat(tmp_path / "assets/banner.png", "white"), (tmp_path / "README.md").write_text("![](assets/banner.png)")
    assert lines_in(tmp_path) == ["[assets/banner.png]"]
    write_parquet(tmp_path / "scores.parquet", [{"run": 1}])
    assert lines_in(tmp_path) == ["[assets/banner.png]"]
    (tmp_path / "scores.parquet").unlink(), pictures.to_parquet(tmp_path / "data/train-0.parquet")
    assert [text for _, text in colours_of(read(tmp_path))] == ["red", "blue", "green"]


def test_the_ids_of_embedded_pictures_do_not_depend_on_their_rows(pictures, tmp_path):
    pictures.to_parquet(tmp_path / "a.parquet")
    before = read(tmp_path / "a.parquet")
    pictures.select([2, 0]).to_parquet(tmp_path / "a.parquet")
    assert [sample.id for sample in read(tmp_path / "a.parquet")] == [before[2].id, before[0].id]
    with pytest.raises(ValueError, match="changed since it was listed"):
        colours_of(before[:1])


def test_mint_pages(tmp_path):
    tiff = io.BytesIO()
    pages = [Image.new("RGB", (40, 30), colour) for colour in ("red", "blue")]
    pages[0].save(tiff, "TIFF", save_all=True, append_images=pages[1:])
    document = {"texts": ["T", None, None], "images": [None, "page_0_image_3", "page_1_image_8"]}
    short = {"texts": [None], "images": ["page_0_image_0"]}
    members = {"a.json": document, "a.tiff": tiff.getvalue(), "b.json": short, "b.tiff": tiff.getvalue()}
    dataset = built(tar := tar_of(tmp_path / "a.tar", members), tmp_path / "out", **SMALL)
    assert [item.pixels()[0, 0, 0].tolist() for item in dataset[0].media] == [[255, 0, 0], [0, 0, 255]]
    assert "images has 1 entries, but a.tar/b.tiff has 2 pages" in dataset.budget()["reason"][1].as_py()
    assert len({content_hash(part.blobs[0]) for part in read(tar)[0].parts[1:]}) == 2


@pytest.mark.parametrize(
    ("members", "meanings"),
    [
        ("s.1.png s.1.txt s.2.png s.2.txt", {"s.1": "[s.1.png]s.1.txt", "s.2": "[s.2.png]s.2.txt"}),
        ("s.0.png s.1.png s.txt", {"s": "[s.0.png][s.1.png]s.txt"}),
        ("s.v2.png s.v2.png.txt t.png t.caption", {"s.v2": "[s.v2.png]s.v2.png.txt", "t": "[t.png]t.caption"}),
        ("b.txt a.png b.png a.txt", {"a": "[a.png]a.txt", "b": "[b.png]b.txt"}),
        ("./a.png ../b.png .c.png", {"a": "[a.png]", "../b": "[../b.png]"}),
    ],
)
def test_which_members_of_a_tar_belong_together(members, meanings, tmp_path):
    samples = read(tar_of(tmp_path / "a.tar", {name: name for name in members.split()}))
    assert {sample.id: line_of(sample).replace("a.tar/", "") for sample in samples} == meanings


def test_a_tars_other_members_are_fields(tmp_path):
    members = {"a.png": "x", "a.cls": "3", "a.npy": "x", "a.json": {"caption": "T", "width": 1}}
    (sample,) = read(tar_of(tmp_path / "a.tar", members), keep="cls")
    assert (line_of(sample), sample.meta, sample.unused_fields) == ("[a.tar/a.png]T", {"cls": 3}, ("width", "npy"))
    assert "['en.txt']" in lines_in(tar_of(tmp_path / "a.tar", {"a.png": "x", "a.en.txt": "T"}))[0]


def test_no_secret_or_absolute_path_is_published(tmp_path):
    private = flat(tmp_path / "hush-hush place/a.png", "red")
    urls = [
        "https://me:hunter2@example.org/a.png",
        "https://example.org/a.png?X-Amz-Signature=hunter2",
        "https://example.org/a.png?oh=00_hunter2hunter2hunter2",
        "//me:hunter2@example.org/a.png?token=hunter2",
        "https://example.org/a.png#access_token=hunter2",
        "s3://me:hunter2@bucket/a.png",
    ]
    places = [*urls, str(private), f"file://{private}", "C:\\hush-hush\\a.png"]
    records = [
        record
        for place in places
        for record in (
            {"image": place},
            {"id": place, "parts": [{"text": "T"}]},
            {"url": place, "images": [None, place], "texts": ["T", None]},
            {"parts": place},
            {"messages": [{"role": place}]},
            {"image": "a.png", "status": "failed", "error_message": f"cannot get {place.replace(' ', '_')} at all"},
        )
    ]
    tar = tar_of(tmp_path / "a.tar", {str(private): private.read_bytes(), f"{tmp_path}/b.txt": "no picture"})
    patchweave.build([write_lines(tmp_path / "in/a.jsonl", records), tar], tmp_path / "out", **SMALL)
    dataset = patchweave.open(tmp_path / "out")
    published = str(dataset.budget().to_pylist()).encode()
    published += b"".join(
        p.read_bytes() for p in (tmp_path / "out").rglob("*") if p.is_file() and "state" not in p.parts
    )
    assert not re.findall(rb"hunter2|hush-hush|" + os.fsencode(tmp_path.name), published)


def test_harmless_queries_and_ids_stay_whole(files):
    for given_id in ("https://example.org/post?id=5&page=2", "/m/0bt9lr", "train/a.png"):
        assert one(files, {"id": given_id, "image": "a.png"}).id == given_id


def test_a_linked_caption_must_stay_inside_the_source_or_beside_its_picture(tmp_path):
    source, blobs = tmp_path / "in", flat(tmp_path / "blobs/1.png", "red").parent
    for name, target in {"a": tmp_path / "in-secret", "b": source / "all.md", "c": blobs / "2"}.items():
        (
            flat(source / f"{name}.png", "red"),
            target.write_text(f"about {name}"),
            os.symlink(target, source / f"{name}.txt"),
        )
    assert [line.endswith("outside the source; copy it there") for line in lines_in(source)] == [True, False, True]
    (source / "c.png").unlink(), os.symlink(blobs / "1.png", source / "c.png")
    assert lines_in(source)[1:] == ["[b.png]about b", "[c.png]about c"]


def test_bare_base64_is_a_picture(files):
    data = (files / "a.png").read_bytes()
    assert one(files, {"image": base64.b64encode(data).decode()}).parts[0].blobs[0].data == data


MANUAL = [
    "My dog:[dog.jpg]and the cat{cat.mp4}",
    "{cat.mp4 2.5-10}{frames/1.png+frames/2.png @4}",
    "[dog.jpg]A dog on a beach.",
    "[dog.jpg]{cat.mp4}A dog, then a cat.",
    "user: [dog.jpg]\nWhat is it? | assistant!: A dog.",
    "user: [dog.jpg]What is it? | assistant!: A dog.",
    "user: [dog.jpg]What is it? | assistant!: A dog.",
    "user: [dog.jpg]What is it? | assistant!: A dog.",
    "system: Be brief. | user: Hello. | assistant!: Hi. | user: {cat.mp4 8-11}Who jumps? | assistant!: The cat.",
    "user: [dog.jpg]What is it? | assistant!: A dog.",
    "user: [dog.jpg]What is it? | assistant!: A dog.",
    f"user: Closer. | assistant!: {CALL} | tool: Done.",
    "We went out.[dog.jpg]She dug a hole.",
    "We went out.[dog.jpg]She dug a hole.",
    "{videos/000101_000150/44.mp4}Rain on a window.",
    "[dog.jpg]A dog on a beach.",
    "[dog.jpg]A dog on a beach.",
    "{cat.mp4}A cat jumps.",
]


def test_each_example_in_the_manual(tmp_path):
    for name in ("dog.jpg", "cat.mp4", "frames/1.png", "frames/2.png", "videos/000101_000150/44.mp4"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True), (tmp_path / name).touch()
    samples = []
    for suffix, text in re.findall(r"^```(json|csv)\n(.*?)^```", (ROOT / "docs/inputs.md").read_text(), re.S | re.M):
        (tmp_path / f"a.{suffix}").write_text(text)
        samples += read(tmp_path / f"a.{suffix}")
    assert list(map(line_of, samples)) == MANUAL
