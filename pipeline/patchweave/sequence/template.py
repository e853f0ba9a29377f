"""Finds a checkpoint's chat template, and runs it in a sandbox with what transformers gives to templates."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from patchweave.errors import SampleError, UsageError
from patchweave.models import hub
from patchweave.models.checkpoint import Checkpoint

Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def find_template(checkpoint: Checkpoint) -> str | None:
    """Return the processor's template, wherever it is kept, or else the tokenizer's."""
    template = checkpoint.processor.get("chat_template")
    template = template or hub.read_config(checkpoint.reference, "chat_template.json").get("chat_template")
    if not template and (path := hub.find_file(checkpoint.reference, "chat_template.jinja")):
        template = path.read_text("utf-8")
    template = template or checkpoint.tokenizer.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}
    found = template.get("default") if isinstance(template, dict) else template
    return str(found) if found else None


class ChatTemplate:
    """A compiled template. `date` is what `strftime_now` gives, so that a dataset's text does not change by the day."""

    def __init__(self, source: str, variables: Mapping[str, str], date: str) -> None:
        def refuse(message: str) -> NoReturn:
            raise TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, ensure_ascii=False, **more: json.dumps(
            value, ensure_ascii=ensure_ascii, **more
        )
        sandbox.globals.update(variables, raise_exception=refuse, strftime_now=datetime.fromisoformat(date).strftime)
        # transformers' {% generation %} only marks assistant text, which we find ourselves.
        source = re.sub(r"(\{%[-+]?\s*)(end)?generation\b", lambda m: m[1] + ("endif" if m[2] else "if true"), source)
        try:
            self._template = sandbox.from_string(source)
        except TemplateError as error:
            raise UsageError(f"the tokenizer's chat template is not valid: {error}") from None
        self.reads_tools = bool(re.search(r"\btools\b", source))

    def render(self, messages: list[Message], tools: Any = None, generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise SampleError("template", f"the chat template refused it: {error}") from None

    def attempt(self, *turns: tuple[str, Any]) -> str:
        """Render roles and their contents to see what the template does with them. A refusal gives nothing."""
        try:
            return self.render([{"role": role, "content": content} for role, content in turns])
        except SampleError:
            return ""
