"""Kernels for what fits on a node. Where a request depends on the node, they may count too many, but never too few."""

from apportion.amounts import HUNDRED_PERCENT, MILLI
from apportion_engine.compiling import by_reference, compiled, entries_using
from apportion_engine.model import ends
from apportion_engine.model.columns import CPU, GPU, POOL
from apportion_engine.model.layout import request_rows as rq
from apportion_engine.model.layout.layout import COUNTED
from apportion_engine.records.values import PART_SHIFT, WHOLE_GPU
from apportion_engine.sieve import tables as t
from apportion_engine.sieve.tables import Array, Room

INPUTS = (t, rq, ends, COUNTED, HUNDRED_PERCENT, MILLI, CPU, GPU, POOL, PART_SHIFT, WHOLE_GPU)
"""What the sieve's kernels take from other modules."""

_entry = entries_using(*INPUTS)
_WORK_OF_TAKING = 8


@compiled
def suits(r: Room, request: int, node: int) -> bool:
    return bool(r.is_usable[node] and r.ranks[r.requests[request, rq.INFO, rq.MATCH], node] >= 0)


@compiled
def count_on(r: Room, request: int, node: int, view: int, enough: int) -> int:
    """How many replicas fit on the node, up to `enough`."""
    gpu, unit = r.requests[request, rq.AMOUNT, GPU], r.requests[request, rq.UNIT, GPU]
    if gpu and r.free[node, view, GPU] < (gpu if unit == rq.FIXED else 1):
        return 0
    if not suits(r, request, node):
        return 0
    count = _count_on_devices(r, gpu, unit, node, view, enough) if gpu else enough
    for column in range(CPU, r.free.shape[2]):
        if count and r.requests[request, rq.AMOUNT, column]:
            count = _count_in_column(r, request, node, view, column, count)
    return count


@compiled
def _count_in_column(r: Room, request: int, node: int, view: int, column: int, enough: int) -> int:
    amount, unit, kind = r.requests[request, rq.AMOUNT, column], r.requests[request, rq.UNIT, column], r.kind_of[node]
    if unit == rq.IF_OFFERED and not r.kinds[kind, rq.OFFERED, column]:
        return enough
    count = _times(r.free[node, view, column], amount, unit, r.kinds[kind, rq.EMPTY, column], enough)
    if column == CPU and r.requests[request, rq.INFO, rq.SHARED_CPU]:
        cores = r.kinds[kind, rq.OTHER, rq.POOL_CORES]
        if amount <= (HUNDRED_PERCENT if unit == rq.PERCENT else cores):
            count += _times(r.free[node, view, POOL], amount, unit, cores, enough)
    return min(count, enough)


@compiled
def _times(free: int, amount: int, unit: int, size: int, enough: int) -> int:
    if unit == rq.PERCENT:
        if not size:
            return 0
        amount = percent_of(size, amount)
    if not amount:
        return enough
    return 0 if free < amount else enough if enough == 1 else min(int(free / amount), enough)


@compiled
def percent_of(size: int, percent: int) -> int:
    return size // HUNDRED_PERCENT * percent + size % HUNDRED_PERCENT * percent // HUNDRED_PERCENT


@compiled
def _count_on_devices(r: Room, gpu: int, unit: int, node: int, view: int, enough: int) -> int:
    kind, idle = r.kind_of[node], r.nodes[node, t.IDLE + view]
    if unit >= rq.BYTES_OF_A_GPU:
        size = r.kinds[kind, rq.OTHER, rq.GPU_BYTES]
        whole = size if unit == rq.BYTES_OF_A_GPU else HUNDRED_PERCENT
        if not size or gpu > whole:
            return 0
        parts = max(int(gpu / whole * WHOLE_GPU) - 2, 1 << PART_SHIFT)  # The float is off by less than 2.
    else:
        gpu = gpu if unit == rq.FIXED else max(percent_of(r.kinds[kind, rq.EMPTY, GPU], gpu), 1)
        if gpu >= MILLI:
            return _times(idle, gpu // MILLI, rq.FIXED, 0, enough)
        parts = gpu << PART_SHIFT
    count = idle * _times(WHOLE_GPU, parts, rq.FIXED, 0, enough)
    for device in range(r.nodes[node, t.FIRST_DEVICE], r.nodes[node, t.FIRST_DEVICE] + r.nodes[node, t.DEVICES]):
        if parts <= r.devices[view, device] < WHOLE_GPU:
            count += _times(r.devices[view, device], parts, rq.FIXED, 0, enough)
    return min(count, enough)


@compiled
def fits_somewhere(r: Room, request: int) -> bool:
    """A request that has fitted nowhere is tried only on the nodes on which something has come free since."""
    serial = r.requests[request, rq.INFO, rq.SERIAL]
    if r.known[request, t.OF_SERIAL] != serial:
        r.known[request, t.OF_SERIAL], r.known[request, t.NOWHERE_UNTIL], r.known[request, t.FITTED_ON] = serial, -1, 0
    return bool(r.known[request, t.NOWHERE_UNTIL] != r.counters[t.GAINS] and _look_for_a_node(r, request))


@compiled
def _look_for_a_node(r: Room, request: int) -> bool:
    since, last = r.known[request, t.NOWHERE_UNTIL], r.known[request, t.FITTED_ON]
    gains, nodes = r.counters[t.GAINS], len(r.nodes)
    is_recent = since >= 0 and gains - since <= min(len(r.gains), nodes)
    for step in range(-1, gains - since if is_recent else nodes) if nodes and _is_within_most(r, request) else range(0):
        if step < 0:
            node = last
        elif is_recent:
            node = r.gains[(gains - 1 - step) & (len(r.gains) - 1)]
        else:
            node = last + step - (nodes if last + step >= nodes else 0)
        if count_on(r, request, node, t.ACTUAL, 1):
            r.known[request, t.FITTED_ON] = node
            return True
    r.known[request, t.NOWHERE_UNTIL] = gains
    return False


@compiled
def _is_within_most(r: Room, request: int) -> bool:
    for column in range(len(r.most)):
        amount, unit = r.requests[request, rq.AMOUNT, column], r.requests[request, rq.UNIT, column]
        if unit != rq.FIXED:
            amount = min(amount, 1) if column == GPU else 0
        if amount > r.most[column] and not (column == CPU and r.requests[request, rq.INFO, rq.SHARED_CPU]):
            return False
    return True


@compiled
def count_in_free(r: Room, request: int, enough: int) -> int:
    """How many replicas fit as things are, up to `enough`."""
    if not fits_somewhere(r, request):
        return 0
    return 1 if enough == 1 else _count_everywhere(r, request, enough)


@compiled
def _count_everywhere(r: Room, request: int, enough: int) -> int:
    count = 0
    for node in range(len(r.nodes)):
        if r.nodes[node, t.MOST_GPU] or not r.requests[request, rq.AMOUNT, GPU]:
            count += count_on(r, request, node, t.ACTUAL, enough - count)
            if count == enough:
                break
    return count


@compiled
def begin_on(r: Room, request: int, node: int, enough: int) -> None:
    """Make the node part of the present trial, with nothing taken from it yet."""
    r.nodes[node, t.TRIED], r.nodes[node, t.GAINED], r.nodes[node, t.TAKEN] = r.counters[t.TRIALS], 0, 0
    r.nodes[node, t.IDLE + t.TRIAL] = r.nodes[node, t.IDLE]
    for column in range(r.free.shape[2]):
        r.free[node, t.TRIAL, column] = r.free[node, t.ACTUAL, column]
    for device in range(r.nodes[node, t.FIRST_DEVICE], r.nodes[node, t.FIRST_DEVICE] + r.nodes[node, t.DEVICES]):
        r.devices[t.TRIAL, device] = r.devices[t.ACTUAL, device]
    r.nodes[node, t.COUNT] = count_on(r, request, node, t.ACTUAL, enough) if fits_somewhere(r, request) else 0


@compiled
def take(r: Room, runs: Array, run: int, request: int, enough: int) -> int:
    """Count a run as gone in the present trial. Returns how many more replicas then fit on its node."""
    node = runs[run, t.NODE]
    r.counters[t.WORK] += _WORK_OF_TAKING
    if r.nodes[node, t.TRIED] != r.counters[t.TRIALS]:
        begin_on(r, request, node, enough)
    for column in range(r.free.shape[2]):
        r.free[node, t.TRIAL, column] += runs[run, t.RUN_FIELDS + column]
    bits, device, idle = runs[run, t.GPU_BITS], r.nodes[node, t.FIRST_DEVICE] + runs[run, t.FIRST_GPU], 0
    while bits:
        if bits & 1:
            r.devices[t.TRIAL, device] += runs[run, t.PER_DEVICE]
            idle += r.devices[t.TRIAL, device] == WHOLE_GPU
        bits, device = bits >> 1, device + 1
    r.nodes[node, t.IDLE + t.TRIAL] += idle + runs[run, t.MORE_GPUS]
    gain: int = count_on(r, request, node, t.TRIAL, enough) - r.nodes[node, t.COUNT]
    r.nodes[node, t.COUNT] += gain
    r.nodes[node, t.GAINED] += gain
    return gain


@compiled
def could_ever_fit(r: Room, job: Array) -> bool:
    return bool(0 < job[t.INCREMENT] <= r.counts[job[t.REQUEST], COUNTED])


@_entry
def fit_somewhere(r: Room, requests: Array) -> None:
    """Replace each request by whether it does."""
    r = by_reference(r)
    for index in range(len(requests)):
        requests[index] = fits_somewhere(r, requests[index])


@_entry
def count_on_each_node(r: Room, request: int) -> None:
    """Leave in each node's COUNT whether a replica fits there."""
    r = by_reference(r)
    for node in range(len(r.nodes)):
        r.nodes[node, t.COUNT] = count_on(r, request, node, t.ACTUAL, 1)


@_entry
def load(r: Room, given: Array, are_gains: bool) -> None:
    """`given` has for each node its row, where its devices begin, their number, its free columns, and its devices."""
    r = by_reference(r)
    at, width = 0, r.free.shape[2]
    while at < len(given):
        node, first, devices, has_gained = given[at], given[at + 1], given[at + 2], are_gains
        at += 3
        for column in range(width):
            has_gained |= given[at + column] > r.free[node, t.ACTUAL, column]
            r.free[node, t.ACTUAL, column] = given[at + column]
        at += width
        idle = most_left = 0
        for device in range(devices):
            left = given[at + device]
            has_gained |= left > r.devices[t.ACTUAL, first + device]
            r.devices[t.ACTUAL, first + device] = left
            idle, most_left = idle + (left == WHOLE_GPU), max(most_left, left)
        at += devices
        r.nodes[node, t.FIRST_DEVICE], r.nodes[node, t.DEVICES], r.nodes[node, t.IDLE] = first, devices, idle
        r.nodes[node, t.MOST_GPU] = max(idle * MILLI, most_left >> PART_SHIFT)
        if has_gained:
            r.gains[r.counters[t.GAINS] & (len(r.gains) - 1)] = node
            r.counters[t.GAINS] += 1
    for column in range(width):
        most = 0
        for node in range(len(r.nodes)):
            free = r.nodes[node, t.MOST_GPU] if column == GPU else r.free[node, t.ACTUAL, column]
            most = max(most, free * r.is_usable[node])
        r.most[column] = most
