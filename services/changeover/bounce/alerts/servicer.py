"""The RPCs of AlertService."""

from changeover import api
from changeover.bounce.alerts.firing import FiringAlerts, key_of
from changeover.runtime.rpc.paging import page


class AlertServicer:
    def __init__(self, alerts: FiringAlerts) -> None:
        self._alerts = alerts

    async def ListAlerts(self, request: api.ListAlertsRequest) -> api.ListAlertsResponse:
        found = {key_of(a): a for a in self._alerts.firing() if request.app in ("", a.app)}
        alerts, token = page(found, request, found.__getitem__)
        return api.ListAlertsResponse(alerts=alerts, next_page_token=token)
