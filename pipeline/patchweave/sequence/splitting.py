"""How transformers' tokenizer classes split text. Those with their own way ignore the one in tokenizer.json."""

from patchweave.models.checkpoint import Config

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_LETTERS = {"Qwen2Tokenizer": r"\p{L}", "Qwen3_5Tokenizer": r"\p{L}\p{M}"}


def splitting_of(tokenizer_class: str | None, config: Config) -> Config:
    """Return the `normalizer` and `pre_tokenizer` that a class sets up, or nothing if it takes the file's."""
    name, adds_space = (tokenizer_class or "").removesuffix("Fast"), config.get("add_prefix_space")
    bytes_ = {"type": "ByteLevel", "add_prefix_space": bool(adds_space), "trim_offsets": True, "use_regex": True}
    if name == "GPT2Tokenizer":
        return {"normalizer": None, "pre_tokenizer": bytes_}
    if letters := _QWEN_LETTERS.get(name):
        words = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*"
        steps = [_split({"Regex": f"{_CONTRACTIONS}|{words}|{_SPACES}"}, "Isolated"), bytes_ | {"use_regex": False}]
        return {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    if name == "LlamaTokenizer":
        scheme = "never" if adds_space is False else "always" if config.get("legacy") else "first"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": spaces}
    if name == "GemmaTokenizer":
        spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        return {"normalizer": spaces, "pre_tokenizer": _split({"String": " "}, "MergedWithPrevious")}
    return {}


def _split(pattern: Config, behavior: str) -> Config:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}
