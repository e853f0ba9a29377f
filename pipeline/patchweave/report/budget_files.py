"""The budget as Parquet, CSV or JSON Lines."""

import contextlib
import csv
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.json as arrow_json
import pyarrow.parquet as pq
from msgspec.structs import asdict, astuple

from patchweave.errors import UsageError
from patchweave.plan.budget import BudgetRow
from patchweave.shards.schema import BUDGET, budget_column, budget_table
from patchweave.storage import files

# A spreadsheet runs a cell that starts like this. Quotes already there get one more, so that reading can undo it.
_FORMULA = re.compile(r"'*[\s]*[=+\-@]|'*[\t\r]")
_BATCH_ROWS = 2**16


def budget_format(location: str) -> str:
    suffix = os.path.splitext(location)[1].lower()
    if suffix not in (".parquet", ".csv", ".jsonl"):
        raise UsageError(f"{location} must end in .parquet, .csv or .jsonl")
    return suffix


@contextlib.contextmanager
def writing_budget(location: str) -> Iterator[Callable[[Sequence[BudgetRow]], object]]:
    suffix = budget_format(location)
    with files.replacing(location) as path:
        if suffix == ".parquet":
            with pq.ParquetWriter(path, BUDGET) as writer:
                yield lambda rows: writer.write_table(budget_table(rows))
        elif suffix == ".jsonl":
            with open(path, "wb") as file:
                yield lambda rows: file.write(msgspec.json.Encoder().encode_lines(map(asdict, rows)))
        else:
            with open(path, "w", encoding="utf-8", newline="") as text:
                table = csv.writer(text)
                table.writerow(BudgetRow.__struct_fields__)
                yield lambda rows: table.writerows(map(_defused, astuple(row)) for row in rows)


def _defused(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def read_budget(location: str) -> Iterator[Any]:
    """Read a budget file as record batches with the budget's columns."""
    suffix = budget_format(location)
    try:
        with files.local_copy(location) as path:
            if suffix == ".parquet":
                batches = pq.ParquetFile(path).iter_batches(_BATCH_ROWS)
            elif suffix == ".jsonl":
                batches = arrow_json.open_json(path, parse_options=arrow_json.ParseOptions(explicit_schema=BUDGET))
            else:
                parsing = arrow_csv.ParseOptions(newlines_in_values=True)
                batches = arrow_csv.open_csv(path, None, parsing, arrow_csv.ConvertOptions(column_types=BUDGET))
            for batch in batches:
                columns = [budget_column(batch, name) for name in BUDGET.names]
                if any(column.null_count for column in columns):
                    raise UsageError(f"{location} is not a budget from `patchweave count`: it has empty cells")
                if suffix == ".csv":
                    columns[0] = pc.replace_substring_regex(columns[0], f"^'({_FORMULA.pattern})", r"\1")
                yield pa.RecordBatch.from_arrays(columns, schema=BUDGET)
    except (pa.ArrowException, OSError, KeyError) as error:
        raise UsageError(f"{location} is not a budget from `patchweave count`: {error}") from None
