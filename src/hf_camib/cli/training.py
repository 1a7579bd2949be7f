"""The commands that train."""

from hf_camib.cli.parser import FlagParser
from hf_camib.runtime.flags import split_off
from hf_camib.studies.arms import StudyArguments
from hf_camib.studies.search import SearchArguments, run_search
from hf_camib.studies.study import run_study
from hf_camib.training import run
from hf_camib.training.arguments import FLAG_GROUPS


def train(parser: FlagParser) -> None:
    run.train(parser.parse(*FLAG_GROUPS))


def study(parser: FlagParser) -> None:
    run_study(*split_off(StudyArguments, parser.parse(StudyArguments, *FLAG_GROUPS)))


def search(parser: FlagParser) -> None:
    run_search(*split_off(SearchArguments, parser.parse(SearchArguments, *FLAG_GROUPS)))
