"""`onekernel predict`: new molecules or table rows, from a finished model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from onekernel.data.csv_text import append_csv
from onekernel.data.dataset import Dataset
from onekernel.data.ownership import exporting
from onekernel.data.progress import log
from onekernel.data.storage import writing
from onekernel.engine.world import World
from onekernel.errors import InputError, some
from onekernel.model.inference import MOST_NEIGHBOURS, Request, inference
from onekernel.model.model import Model
from onekernel.model.predictions import assemble
from onekernel.model.probes import check_libraries
from onekernel.model.results import load_part, store_of
from onekernel.outputs.exports import check_predictions, trained_on
from onekernel.outputs.folder import Folder
from onekernel.outputs.predictions import Columns, as_columns, neighbour_columns

_OTHER_GEOMETRY = (
    "Rows marked 'other geometry' have bond lengths unlike the training set's, as from another force field or level of "
    "theory, and their errors can be many times the intervals. Optimise them as the training set was, or train with "
    "`data.geometry: rebuilt`, which makes its own geometries."
)


def open_model(folder: Folder) -> Model:
    """Refuses a model that the installed libraries would describe queries wrongly for."""
    model: Model = load_part(folder.finished_model(), "model")
    if model.study.recipe.libraries:
        check_libraries(model.study, store_of(folder.model, model.study.token).descriptions())
    return model


def _checked(model: Model, folder: Folder, request: Request) -> Request:
    if request.variances and not model.study.recipe.validates_by_folds:
        store_of(folder.model, model.study.token).inverse(model.factors[0])
    if request.variances and (names := [learnt.fit.name for learnt in model.properties if not learnt.interval]):
        log.warning("There are too few training values to calibrate an interval for %s.", some(names))
    if not 0 <= request.neighbours <= MOST_NEIGHBOURS:
        raise InputError(f"The count of neighbours must be at most {MOST_NEIGHBOURS}, not {request.neighbours}.")
    if request.neighbours and not model.factors:
        raise InputError("Neighbours are those of a kernel, and this model is a baseline alone.")
    return replace(request, neighbours=min(request.neighbours, model.study.order()))


def predicted_columns(
    world: World, folder: Folder, model: Model | None, batches: Iterable[Dataset], request: Request
) -> Iterator[Columns]:
    """Rank 0 has the model and the batches of queries, and gets the columns of each. All ranks exhaust it."""
    request = world.broadcast(world.given(model, lambda model: _checked(model, folder, request)))
    infer = inference(world, model, store_of(folder.model, world.broadcast(model and model.study.token)), request)
    remaining, warned = iter(batches), False
    while world.broadcast((rows := world.on_root(lambda: next(remaining, None))) is not None):
        inferred = infer(rows)
        if model and inferred and rows:
            predictions, study = assemble(model, rows, inferred, request.variances), model.study
            if not warned and (warned := "other geometry" in predictions.status.levels):
                log.warning(_OTHER_GEOMETRY)
            yield as_columns(predictions, rows) + neighbour_columns(study.training.ids[study.leaders], inferred)


def _under(header: list[str], columns: Columns) -> Columns:
    """A later batch of molecules may lack reference values that the first had, or bring others."""
    found = dict(columns)
    if late := sorted(found.keys() - set(header)):
        log.warning("Left out %s: the first molecules have no such value, so the header lacks it.", some(late))
    return [(name, found.get(name, np.full(len(found["id"]), np.nan))) for name in header]


def predict(
    world: World,
    path: Path,
    read: Callable[[Model], tuple[Iterable[Dataset], list[Path]]],
    output: Path,
    request: Request,
) -> None:
    """`read` gives the queries in batches, and the files that they come from."""
    folder, counts = Folder(path), Counter[str]()
    model = world.on_root(lambda: open_model(folder))
    batches: Iterable[Dataset] = ()
    header: list[str] = []
    with ExitStack() as export:
        with world.together():
            if model is not None:
                batches, inputs = read(model)
                check_predictions(output, [*inputs, *trained_on(model.study.configuration)], model.names)
                file = export.enter_context(export.enter_context(exporting(output)).open("wb"))
        for columns in predicted_columns(world, folder, model, batches, request):
            counts.update(status.partition(":")[0] for status in dict(columns)["status"])
            header = header or [name for name, _ in columns]
            with writing(output):
                append_csv(file, _under(header, columns))
    log.info("Wrote %s: %s.", output, ", ".join(f"{count:,} {status}" for status, count in counts.most_common()))
