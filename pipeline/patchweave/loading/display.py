"""How a sample shows itself in a notebook. The package fills this in, since `report` lies above `loading`."""

from collections.abc import Callable
from typing import Any

renderers: dict[str, Callable[[Any], str]] = {}
