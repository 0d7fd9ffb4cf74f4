"""`onekernel report`: draws the report again from model.h5."""

from pathlib import Path

from onekernel.outputs.folder import Folder
from onekernel.outputs.model import load_results
from onekernel.outputs.publish import draw_report


def report(path: Path) -> None:
    draw_report(path, load_results(Folder(path).finished_model()))
