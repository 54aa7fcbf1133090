"""The models that a server starts without, so that one missing folder does not stop the others."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.errors import LaunchError, SettingsError
from launcher.planning.multi_model.plan import Build, blaming, build_multi_model_plan, member_of
from launcher.planning.plan import Plan
from launcher.settings.tables import Table

_FILES = {"model.name", "model.draft", "model.adapter"}


def plan_loadable_models(tables: Sequence[Table], build: Build) -> Plan:
    """A model whose files cannot be read or run gets no share. A wrong setting still raises."""
    faults = {table.name: fault for table in tables if (fault := _fault(table, build))}
    sound = [table for table in tables if table.name not in faults]
    plan = build_multi_model_plan(sound or tables, build, None, 0, True)
    if not (sound and plan.lineup):
        return plan
    left_out = tuple(
        replace(member_of(table, build(table.merged, share=0, sizer=None)), fault=fault)
        for table in tables
        if (fault := faults.get(table.name))
    )
    return replace(plan, lineup=replace(plan.lineup, left_out=left_out))


def _fault(table: Table, build: Build) -> str | None:
    try:
        build(table.merged, share=0).check_servable()
    except SettingsError as error:
        if not {problem.key for problem in error.problems} <= _FILES:
            raise blaming(table, error) from None
        return " ".join(problem.message for problem in error.problems)
    except LaunchError as error:
        return str(error)
    return None
