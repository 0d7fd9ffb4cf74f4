"""How `add-property` and `add-rows` begin: with a finished folder that is theirs alone, and has room for the change."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from onekernel.engine.resources import gibibytes
from onekernel.errors import InputError
from onekernel.model.results import Results, load_results, store_of
from onekernel.outputs.folder import Folder


def claim_results(folder: Folder, transaction: ExitStack) -> Results:
    """Keeps other jobs out until the transaction ends. Refuses a model that lacks its inverses."""
    path = folder.finished_model()
    transaction.enter_context(folder.claimed())
    results = load_results(path)
    for factor in results.model.factors:
        store_of(path, results.token).inverse(factor)
    return results


def check_rewriting(folder: Folder, old: Results, others: Iterable[str], inputs: Iterable[Path]) -> None:
    """Refuses, ahead of the work, to write the tables, the page and these other files anew where they cannot be."""
    from onekernel.outputs.publish import table_files

    names = [*table_files(hip="hip" in old.metrics), "report.html", *others]
    folder.check(names, inputs)
    needed = sum(path.stat().st_size for name in names if (path := folder.path / name).exists())
    if needed > (free := shutil.disk_usage(folder.path).free):
        raise InputError(
            f"The new files need at least {gibibytes(needed)} of disk in {folder.path}, and {gibibytes(free)} are "
            "free. The old ones stay until the new ones are whole. The model is unchanged."
        )
