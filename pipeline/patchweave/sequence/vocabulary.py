"""A tokenizer's files, with an id for each control token that a profile needs."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Tokenizer

from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.plan.profile import Markers, Profile

TIME_PIECES = ("<", " seconds", ">", ".", *"0123456789")
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer_json: str  # with the added control tokens
    control_ids: dict[
        str, int
    ]  # by token, and by use: `bos`, `eos`, `pad`, `tag`, and `image` and `video` placeholders
    size: int
    special_tokens: dict[str, str]  # `bos_token` and the like, for the chat template
    chat_template: str | None = None  # loaded only for conversations

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.tokenizer_json.encode()).hexdigest()


def is_ordinary(marker: str) -> bool:
    """Some markers are everyday text, which users' text may hold too."""
    return marker in TIME_PIECES or marker.isspace()


def vocabulary_of(profile: Profile) -> Vocabulary:
    """Load a profile's tokenizer and chat template."""
    return with_chat_template(load_vocabulary(profile.tokenizer, profile.markers), profile.tokenizer)


def load_vocabulary(reference: str, markers: Markers) -> Vocabulary:
    """A control token that the tokenizer lacks gets the next free id."""
    try:
        path = hub.require_file(reference, "tokenizer.json")
    except hub.HubError as error:
        raise hub.HubError(f"{error} --tokenizer chooses another tokenizer.") from None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more particular
        raise UsageError(f"{path} is not a tokenizer.json: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    config = hub.read_config(reference, "tokenizer_config.json")
    special = _special_tokens(config, tokenizer)

    def id_of(token: str) -> int:
        ids = tokenizer.encode(token, add_special_tokens=False).ids
        if tokenizer.token_to_id(token) is None and not (is_ordinary(token) and len(ids) == 1):
            tokenizer.add_special_tokens([token])
        found = tokenizer.token_to_id(token)
        return int(ids[0] if found is None else found)

    tokens = [markers.around, *markers.before, markers.chunk_end, markers.image, markers.video, *markers.after]
    tokens += TIME_PIECES if markers.wrap == "timed-step" else ()
    ids = {token: id_of(token) for token in tokens if token}
    ids |= {"image": ids[markers.image], "video": ids[markers.video or markers.image]}
    ids["tag"] = ids[(*markers.before, markers.image)[0]]
    ids["eos"] = id_of(special.get("eos_token", "<EOS>"))
    if markers.bos:
        ids["bos"] = id_of(special.get("bos_token", "<BOS>"))
    ids["pad"] = id_of(special["pad_token"]) if "pad_token" in special else ids["eos"]
    return Vocabulary(tokenizer.to_str(), ids, tokenizer.get_vocab_size(), special)


def _special_tokens(config: dict[str, Any], tokenizer: Any) -> dict[str, str]:
    named = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    special = {key: value for key, value in named.items() if key.endswith("_token") and isinstance(value, str)}
    # Older tokenizers leave these to their Python class, and a lone tokenizer.json never names them.
    added = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    for key, usual in (
        ("bos_token", ("<s>", "<bos>", "<|begin_of_text|>", "[CLS]", "<|endoftext|>")),
        ("eos_token", ("</s>", "<eos>", "<|end_of_text|>", "[SEP]", "<|endoftext|>")),
    ):
        if key not in special and (token := next((token for token in usual if token in added), None)):
            special[key] = token
    return special


def with_chat_template(vocabulary: Vocabulary, reference: str) -> Vocabulary:
    """Apart from `load_vocabulary`, because it may have to ask the hub about files that most tokenizers lack."""
    template = hub.read_config(reference, "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = next((entry["template"] for entry in template if entry.get("name") == "default"), None)
    if template is None and (path := hub.find_optional(reference, "chat_template.jinja")):
        template = path.read_text("utf-8")
    return replace(vocabulary, chat_template=template or PLAIN_TEMPLATE)
