"""Plan without the models that cannot load, so that one missing folder does not stop the others."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.errors import LaunchError, SettingsError
from launcher.planning.multi_model.needs import Build
from launcher.planning.multi_model.plan import (
    build_multi_model_plan,
    make_entry,
    with_table_keys,
)
from launcher.planning.plan import Plan
from launcher.settings.profiles import Requirements
from launcher.settings.tables import Table

_FILE_KEYS = {"model.name", "model.draft", "model.adapter"}


def plan_loadable_models(tables: Sequence[Table], build: Build, requires: Requirements) -> Plan:
    """Build a multi-model plan that gives no share to a model whose files cannot be read or run.

    A wrong setting still raises. If no model can load, none is left out, so that the usual error is
    reported.
    """
    faults = {table.name: fault for table in tables if (fault := _find_fault(table, build))}
    loadable = [table for table in tables if table.name not in faults]
    plan = build_multi_model_plan(loadable or tables, build, requires)
    if not (loadable and plan.multi_model):
        return plan
    left_out = tuple(
        replace(make_entry(table, build(table.resolved, share=0, sizer=None)), fault=fault)
        for table in tables
        if (fault := faults.get(table.name))
    )
    return replace(plan, multi_model=replace(plan.multi_model, left_out=left_out))


def _find_fault(table: Table, build: Build) -> str | None:
    """Return why the model cannot be loaded, or None."""
    try:
        build(table.resolved, share=0).check_servable()
    except SettingsError as error:
        if not {problem.key for problem in error.problems} <= _FILE_KEYS:
            raise with_table_keys(table, error) from None
        return " ".join(problem.message for problem in error.problems)
    except LaunchError as error:
        return str(error)
    return None
