"""A tokenizer's files, with an id for each control token that a profile needs."""

import datetime
import hashlib
import re
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from patchweave.errors import UsageError
from patchweave.models import hub
from patchweave.models.checkpoint import Checkpoint, Config, named_tokens
from patchweave.plan.markers import Markers
from patchweave.plan.profile import DEFAULT_TOKENIZER, Profile
from patchweave.sequence.splitting import splitting_of
from patchweave.sequence.template import ChatTemplate, find_template

_TIME_PIECES = ("<", " seconds", ">", ".", *"0123456789")
# Older tokenizers leave these to their Python class, and a lone tokenizer.json never names them.
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "[CLS]", "<|endoftext|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "[SEP]", "<|endoftext|>"),
}


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer_json: str  # with the added control tokens
    splitting: Config  # parts of tokenizer.json that transformers replaces when it loads this tokenizer
    # By token, and by use: `bos`, `eos`, `pad`, `tag`, and the `image` and `video` placeholders.
    control_ids: dict[str, int]
    size: int
    named_tokens: dict[str, str]  # `bos_token` and the like, for the chat template
    structural: frozenset[str]  # the tokens that users' text can never become
    chat_template: str | None
    date: str  # that the chat template takes for today

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.tokenizer_json.encode()).hexdigest()


def vocabulary_of(profile: Profile, date: str | None = None) -> Vocabulary:
    """Load a profile's tokenizer and chat template. A control token that the tokenizer lacks gets the next free id."""
    checkpoint, markers = Checkpoint(profile.tokenizer), profile.markers
    tokenizer = _read_tokenizer(profile.tokenizer)
    if profile.checkpoint:
        _add_configured_tokens(tokenizer, checkpoint.tokenizer)
    named, usual = named_tokens(checkpoint.tokenizer), _usual_tokens(tokenizer)
    ids = _control_ids(tokenizer, markers, usual | named)
    named = {key: token for key, token in usual.items() if key not in checkpoint.tokenizer} | named
    named.setdefault("eos_token", tokenizer.id_to_token(ids["eos"]))
    # The default tokenizer has no template, and asking the hub so would slow every first build.
    template = None if profile.tokenizer == DEFAULT_TOKENIZER else find_template(checkpoint)
    date = date or datetime.date.today().isoformat()
    controls = {tokenizer.id_to_token(number) for name, number in ids.items() if not _is_everyday(name)}
    controls |= {*named.values(), *_structural_tokens(tokenizer, markers, template, named, date)}
    splitting = splitting_of(profile.tokenizer_class, checkpoint.tokenizer)
    size = tokenizer.get_vocab_size()
    return Vocabulary(tokenizer.to_str(), splitting, ids, size, named, frozenset(controls), template, date)


def _read_tokenizer(reference: str) -> Any:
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
    return tokenizer


def _add_configured_tokens(tokenizer: Any, config: Config) -> None:
    """Add the tokens that only tokenizer_config.json lists, as transformers does."""
    for _, fields in sorted((config.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0])):
        if tokenizer.token_to_id(fields["content"]) is None:
            tokenizer.add_tokens([AddedToken(**fields)])


def _usual_tokens(tokenizer: Any) -> dict[str, str]:
    special = {token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special}
    return {key: token for key, usual in _USUAL_TOKENS.items() for token in reversed(usual) if token in special}


def _is_everyday(marker: str) -> bool:
    """Some markers are ordinary text, which users' text may hold too."""
    return marker in _TIME_PIECES or marker.isspace()


def _control_ids(tokenizer: Any, markers: Markers, named: dict[str, str]) -> dict[str, int]:
    def find(token: str) -> int | None:
        ids = tokenizer.encode(token, add_special_tokens=False).ids
        found: int | None = tokenizer.token_to_id(token)
        return ids[0] if found is None and _is_everyday(token) and len(ids) == 1 else found

    def id_of(token: str) -> int:
        if find(token) is None:
            tokenizer.add_special_tokens([token])
        return find(token) or 0

    ids = {token: id_of(token) for token in markers.tokens}
    if markers.wrap == "timed-step":
        ids |= {piece: number for piece in _TIME_PIECES if (number := find(piece)) is not None}
    ids |= {"image": ids[markers.image], "video": ids[markers.placeholder("video")]}
    ids["tag"] = ids[(*markers.before, markers.image)[0]]
    ids["eos"] = id_of(named.get("eos_token", "<EOS>"))
    if markers.bos:
        ids["bos"] = id_of(named.get("bos_token", "<BOS>"))
    ids["pad"] = id_of(named["pad_token"]) if "pad_token" in named else ids["eos"]
    return ids


def _structural_tokens(
    tokenizer: Any, markers: Markers, template: str | None, named: dict[str, str], date: str
) -> set[str]:
    """Return the added tokens that give a sequence its structure. Others, such as box markers, are users' to write.

    Those are the special tokens that the template names, and any added token that it puts between plain turns. Without
    a template nothing tells them apart, so every special token counts.
    """
    added = {token.content: token.special for token in tokenizer.get_added_tokens_decoder().values()}
    if template is None:
        return {token for token, is_special in added.items() if is_special}
    chat, between = ChatTemplate(template, named, date), ""
    for content in ("a", [{"type": "text", "text": "a"}]):
        turns = [(role, content) for role in ("system", "user", "assistant", "user")]
        between += chat.attempt(*turns) + chat.attempt(*turns[1:])
    written = " ".join((template, *(token for usual in _USUAL_TOKENS.values() for token in usual)))
    return {
        token
        for token, is_special in added.items()
        if re.fullmatch(markers.other_tags, token)
        or (is_special and token in written)
        or (token in between and not token.isspace())
    }
