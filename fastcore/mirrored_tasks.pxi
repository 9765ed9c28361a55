# A service's copy of the cluster's tasks, taking a watch's whole message at a time.


cdef class MirroredTasks:
    """Every task by id, the live ones by host, and those that count toward their apps in `table`.

    `flags_of` gives what the service knows of a live task beyond the record, or None for a
    stranger: a task that only shares its app's name.
    """

    cdef readonly dict by_id
    cdef readonly TaskTable table
    cdef dict on_host, strangers
    cdef object flags_of

    def __cinit__(self, flags_of):
        self.by_id, self.on_host, self.strangers = {}, {}, {}
        self.table, self.flags_of = TaskTable(), flags_of

    def take(self, encodings):
        """Returns the tasks that differ from what was known of them."""
        cdef TaskFacts task, before
        cdef list changed = []
        cdef bint is_listed
        for encoded in encodings:
            task = TaskFacts.__new__(TaskFacts, encoded)
            before = self.by_id.get(task.id)
            is_listed = before is not None and before.is_live
            if before is not None:
                if before.encoded == task.encoded:
                    continue
                task.id = before.id  # The one string that all the indexes share.
            if is_listed and not (task.is_live and task.host == before.host):
                self.unlist(before)
                is_listed = False
            self.by_id[task.id] = task
            if task.is_live:
                self.count(task)
                if not is_listed:
                    index(self.on_host, task.host, task.id)
            changed.append(task)
        return changed

    def remove(self, task_ids):
        """Returns those that were live."""
        cdef TaskFacts task
        cdef list were_live = []
        for task_id in task_ids:
            task = self.by_id.pop(task_id, None)
            if task is not None and task.is_live:
                self.unlist(task)
                were_live.append(task)
        return were_live

    cpdef TaskFacts live(self, str task_id):
        cdef TaskFacts task = self.by_id.get(task_id)
        return task if task is not None and task.is_live else None

    def live_on(self, str host):
        return [self.by_id[task_id] for task_id in self.on_host.get(host, ())]

    cpdef refresh(self, str task_id):
        """Take up a change in what `flags_of` says of a task."""
        cdef TaskFacts task = self.live(task_id)
        if task is not None:
            self.count(task)

    def refresh_app(self, str app):
        for task_id in (*self.table.task_ids(app), *self.strangers.get(app, ())):
            self.refresh(task_id)

    cdef int count(self, TaskFacts task) except -1:
        flags = 0 if self.flags_of is None else self.flags_of(task)
        if flags is None:
            self.table.remove(task.id)
            index(self.strangers, task.app, task.id)
        else:
            self.table.put_task(task, flags)
            unindex(self.strangers, task.app, task.id)

    cdef int unlist(self, TaskFacts task) except -1:
        self.table.remove(task.id)
        unindex(self.on_host, task.host, task.id)
        unindex(self.strangers, task.app, task.id)


cdef int index(dict by_key, str key, str task_id) except -1:
    cdef dict members = by_key.get(key)
    if members is None:
        members = by_key[key] = {}
    members[task_id] = None


cdef int unindex(dict by_key, str key, str task_id) except -1:
    cdef dict members = by_key.get(key)
    if members is not None:
        members.pop(task_id, None)
        if not members:
            del by_key[key]
