"""A pytest plugin for the GPU check. It writes down each result as it comes, so that a crash or a hang loses none.

The journal has one JSON object on each line. A test that it names already is not run again.
"""

import json
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--journal", type=Path, help="the file that the results are added to")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Journal(config.getoption("journal")))


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, **entry: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file)

    def write_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        text = report.longreprtext
        if isinstance(report.longrepr, tuple):  # of a skip: the file, the line and the reason
            text = report.longrepr[2].removeprefix("Skipped: ")
        facts = {name: str(value) for name, value in getattr(report, "user_properties", ())}
        self.write(test=report.nodeid, phase=report.when, outcome=report.outcome, text=text, facts=facts)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.write_report(report)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        begun = {json.loads(line)["test"] for line in self.path.read_text(encoding="utf-8").splitlines()}
        items[:] = [item for item in items if item.nodeid not in begun]

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.write(test=nodeid, phase="start")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.write_report(report)
