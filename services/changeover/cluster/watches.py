"""What the record's watchers are sent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from functools import partial
from weakref import WeakKeyDictionary

from changeover import api
from changeover.cluster.outbox import Outbox
from changeover.cluster.record import ClusterRecord, Key
from changeover.fastcore.task_record import STANDING, repeated
from changeover.runtime.clock import Clock
from changeover.runtime.rpc.watch import Feed, Part

Update = api.WatchClusterResponse

_OPENING_SECONDS_PER_TASK = 20e-6
_LONGEST_OPENING_SECONDS = 20


class Watches:
    """The watches of the whole record, and of single apps' endpoints."""

    def __init__(self, record: ClusterRecord, clock: Clock) -> None:
        self._record = record
        self._clock = clock
        self._opened = asyncio.Event()
        # An app's watchers share one list, with the sequence of its feed at the time.
        self._endpoints = WeakKeyDictionary[Feed[None], tuple[int, api.WatchEndpointsResponse]]()

    async def open(self, outboxes: Iterable[Outbox]) -> None:
        """Let watches of the record begin, once the engines have been asked about its tasks.

        Any sooner, every watcher would hear of every task twice: as unknown, and as it was before.
        An engine that is away is awaited for about as long as that would take.
        """
        seconds = self._record.tasks.live_count * _OPENING_SECONDS_PER_TASK
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _LONGEST_OPENING_SECONDS)):
                for outbox in outboxes:
                    await outbox.caught_up.wait()
        self._opened.set()

    async def of_cluster(self, wanted: api.WatchClusterRequest) -> AsyncIterator[Update]:
        await self._opened.wait()
        keys, describe = partial(self._keys, wanted), partial(self._describe, wanted)
        async with contextlib.aclosing(self._record.feed.watch(keys, describe)) as updates:
            async for update in updates:
                yield update

    async def of_endpoints(self, app: str) -> AsyncIterator[api.WatchEndpointsResponse]:
        feeds = self._record.app_feeds
        feed = feeds.setdefault(app, Feed(self._clock))

        def describe(_: Part[None]) -> api.WatchEndpointsResponse:
            if feed not in self._endpoints or self._endpoints[feed][0] != feed.sequence:
                latest = api.WatchEndpointsResponse.FromString(self._record.tasks.endpoints(app))
                latest.snapshot = True
                self._endpoints[feed] = feed.sequence, latest
            return self._endpoints[feed][1]

        try:
            async with contextlib.aclosing(feed.watch(list, describe)) as updates:
                async for update in updates:
                    yield update
        finally:
            if not feed.is_watched and feeds.get(app) is feed:
                del feeds[app]

    def _keys(self, wanted: api.WatchClusterRequest) -> list[Key]:
        record = self._record
        keys: list[Key] = [("cluster", name) for name in record.clusters]
        keys += (("host", name) for name in record.hosts)
        if wanted.standing_offers:
            keys += (("offer", STANDING + name) for name in record.hosts)
        keys += (("offer", offer_id) for offer_id in record.engine_offers)
        keys += (("workload", app) for app in record.workloads)
        keys += record.tasks.encoded.values()
        return keys

    def _describe(self, wanted: api.WatchClusterRequest, part: Part[Key]) -> Update:
        record = self._record
        update = Update(revision=record.revision, snapshot=part.snapshot, more=part.more)
        update.revision.sequence = part.sequence
        offer_ids = []
        for kind, name in [key for key in part.keys if isinstance(key, tuple)]:
            if kind == "offer":
                offer_ids.append(name)
            else:
                self._add_other(update, wanted, kind, name)
        self._add_tasks(update, wanted, part)
        if wanted.standing_offers or wanted.engine_offers:
            self._add_offers(update, wanted, offer_ids)
        return update

    def _add_tasks(self, update: Update, wanted: api.WatchClusterRequest, part: Part[Key]) -> None:
        if part.snapshot:
            present = [key for key in part.keys if isinstance(key, bytes)]
        else:
            known = self._record.tasks.encoded
            ids = [key for key in part.keys if isinstance(key, str)]
            present = list(filter(None, map(known.get, ids)))
            if len(present) < len(ids):
                update.removed_task_ids.extend(each for each in ids if each not in known)
        is_encoded = wanted.encoded_tasks
        number = Update.ENCODED_TASKS_FIELD_NUMBER if is_encoded else Update.TASKS_FIELD_NUMBER
        update.MergeFromString(repeated(number, present))

    def _add_offers(self, update: Update, wanted: api.WatchClusterRequest, ids: list[str]) -> None:
        standing, from_engines = wanted.standing_offers, wanted.engine_offers
        offers = []
        for offer_id in ids:
            if not (standing if offer_id.startswith(STANDING) else from_engines):
                continue
            if encoded := self._record.encoded_offer(offer_id):
                offers.append(encoded)
            else:
                update.removed_offer_ids.append(offer_id)
        is_encoded = wanted.encoded_offers
        number = Update.ENCODED_OFFERS_FIELD_NUMBER if is_encoded else Update.OFFERS_FIELD_NUMBER
        update.MergeFromString(repeated(number, offers))

    def _add_other(
        self, update: Update, wanted: api.WatchClusterRequest, kind: str, name: str
    ) -> None:
        record = self._record
        if kind == "cluster":
            update.clusters.append(record.clusters[name])
        elif kind == "host":
            if name in record.hosts:
                update.hosts.append(record.hosts[name])
            else:
                update.removed_hosts.append(name)
        elif kind == "workload" and wanted.workloads:
            if name in record.workloads:
                update.workloads.append(record.workloads[name])
            else:
                update.removed_workloads.append(name)
