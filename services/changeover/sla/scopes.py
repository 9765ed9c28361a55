"""Which apps each call is about, for tokens that are limited to some. Other calls are refused."""

from changeover import api
from changeover.runtime.auth.scopes import Rules, about, harmless
from changeover.sla.ledger import Ledger


def scope_rules(ledger: Ledger) -> Rules:
    async def of_removals(request: api.AcquirePermitsRequest | api.KillTasksRequest) -> list[str]:
        """A task that is listed under another app than its own is refused as invalid."""
        return [each.app for each in request.apps]

    async def of_permits(request: api.ReleasePermitsRequest) -> list[str]:
        return [ledger.permits[name].app for name in request.task_ids if name in ledger.permits]

    def members(budget: str) -> list[str]:
        return list(ledger.budgets[budget].apps) if budget in ledger.budgets else []

    async def of_new_budget(request: api.SetBudgetRequest) -> list[str]:
        return [*request.budget.apps, *members(request.budget.name)]

    async def of_budget(request: api.DeleteBudgetRequest) -> list[str]:
        return members(request.name)

    return {
        "AcquirePermits": of_removals,
        "KillTasks": of_removals,
        "ReleasePermits": of_permits,
        "SetBudget": of_new_budget,
        "DeleteBudget": of_budget,
        **about("record.app", "SetAppRecord"),
        **about("app", "DeleteAppRecord", "SetFreeze"),
        **harmless("GetAppRecord", "ListAppRecords", "ListBudgets", "ListPermits", "GetFreeze"),
        **harmless("CheckRemovals", "PreviewRemovals", "EvaluatePolicy", "WatchGate"),
    }
