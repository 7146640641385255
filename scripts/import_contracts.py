"""A contract for import-linter that forbids cycles among files. Its own `acyclic_siblings` compares whole folders."""

import graphlib

from grimp import ImportGraph
from importlinter import Contract, ContractCheck, fields, output


class AcyclicFiles(Contract):
    """No file of `package` imports itself, however indirectly. Imports under TYPE_CHECKING count."""

    package = fields.StringField()

    def check(self, graph: ImportGraph, verbose: bool) -> ContractCheck:
        importers = {
            name: graph.find_modules_that_directly_import(name) for name in graph.find_descendants(self.package)
        }
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check: ContractCheck) -> None:
        output.print_error(" -> ".join(check.metadata["cycle"]))
