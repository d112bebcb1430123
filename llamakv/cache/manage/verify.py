"""`verify`: checks every entry, and that the index agrees with the files."""

from dataclasses import dataclass, field

from llamakv.cache import kinds
from llamakv.cache.manage.stats import RevisionFinder, outdated_pins
from llamakv.cache.store.entry import PACKED_MAGIC, bytes_on_disk, is_key, kind_of, map_file, parse
from llamakv.cache.store.faults import DamagedError
from llamakv.cache.store.layout import FORMAT_VERSION, CacheLayout, read_document
from llamakv.cache.store.pins import read_pins
from llamakv.cache.store.store import Store
from llamakv.cache.store.transaction import DirectoryLock, Transaction
from llamakv.cache.store.usage import UsageIndex
from llamakv.units import format_size

_LOCK_TIMEOUT_SECONDS = 30.0


@dataclass
class Verification:
    """What `verify` found. `entries` and `size_bytes` count the sound entries."""

    entries: int = 0
    size_bytes: int = 0
    problems: list[str] = field(default_factory=list)
    """What is wrong now."""
    repaired: list[str] = field(default_factory=list)
    """The problems that were found and are gone now."""
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, each with the reason."""
    outdated_pins: list[str] = field(default_factory=list)
    """The pins that are sound, but that another llama.cpp made. `llamakv warm --pins` computes them again."""


def verify(store: Store, revision: RevisionFinder, *, repair: bool) -> Verification:
    """Check a directory. With `repair`, remove what is damaged, rebuild the index and check again."""
    report = _verify_files(store, repair=repair)
    report.outdated_pins = outdated_pins(store, read_pins(store.layout)[0], revision)
    return report


def _verify_files(store: Store, *, repair: bool) -> Verification:
    store.flush()
    report, damaged = _check(store)
    if not repair or not report.problems:
        return report

    def change(transaction: Transaction) -> None:
        transaction.remove(damaged)
        transaction.reconcile()
        transaction.pinned_keys()  # Reading the pins restores damaged ones.
        transaction.enforce_budget()

    store.transact(change)
    after, _ = _check(store)
    after.repaired = [problem for problem in report.problems if problem not in after.problems]
    return after


def _check(store: Store) -> tuple[Verification, list[str]]:
    """Return a report, and the keys of the damaged entries."""
    layout = store.layout
    report, damaged = Verification(), []
    if not layout.home.is_dir():
        report.unchecked.append(f"everything, since {layout.root} holds no cache")
        return report, []
    # Payloads are read without the lock, so that a long check holds up no writer.
    for key in filter(is_key, layout.stored_keys()):
        try:
            record, payload = parse(map_file(layout.entry(key)))
            if record.key != key:
                raise DamagedError("it holds another key")
            if payload[: len(PACKED_MAGIC)] == PACKED_MAGIC and kind_of(key) in kinds.RANGES:
                from llamakv.cache.prefix.packing import unpack  # It loads numpy, which other entries do without.

                unpack(payload)
        except FileNotFoundError:
            continue
        except (DamagedError, OSError) as error:
            damaged.append(key)
            report.problems.append(f"the entry {key} is damaged: {error}")
        else:
            report.entries += 1
            report.size_bytes += bytes_on_disk(record, len(payload))
    if problems := _document_problems(layout):
        report.problems += problems
        report.unchecked.append("the accounting, since opening the index would repair the files above")
    elif not store.writes_disk:
        report.unchecked.append("the accounting, since the directory is read-only")
    else:
        try:
            lock = DirectoryLock(layout, store.faults)
            report.problems += lock.run(_accounting_problems, heal=False, lock_timeout=_LOCK_TIMEOUT_SECONDS)
        except TimeoutError as error:
            report.problems.append(f"the accounting cannot be checked: {error}")
        except DamagedError as error:
            report.problems.append(f"the index is damaged: {error}")
        except OSError as error:
            report.unchecked.append(f"the accounting, since the index cannot be opened: {error}")
    return report, damaged


def _document_problems(layout: CacheLayout) -> list[str]:
    """Return what is wrong with the pin files, the settings, the format file and the folders."""
    problems = [f"the pin file {path.name} is damaged" for path in read_pins(layout)[1]]
    problems += [f"{path.name} is a folder for a file, or a file for a folder" for path in layout.misshapen()]
    if layout.stated_format() != FORMAT_VERSION:
        problems.append(f"{layout.format_file.name} states no format")
    try:
        read_document(layout.settings)
    except (DamagedError, IsADirectoryError) as error:
        problems.append(f"{layout.settings.name} is damaged: {error}")
    return problems


def _accounting_problems(transaction: Transaction) -> list[str]:
    """Return where the index and the pins disagree with the files, and whether the budget is exceeded."""
    layout = transaction.layout
    rows = transaction.index.snapshot()
    on_disk = set(filter(is_key, layout.stored_keys()))
    problems = [f"the index lists {key}, which is missing" for key in sorted(rows.keys() - on_disk)]
    problems += [f"the index lacks {key}" for key in sorted(on_disk - rows.keys())]
    missized = [key for key in on_disk & rows.keys() if not transaction.has_right_size(key, rows[key])]
    problems += [f"the index has a wrong size for {key}" for key in missized]
    problems += [f"{path.relative_to(layout.root)} is a leftover" for path in transaction.leftovers()]
    recounted = UsageIndex({})
    recounted.recount(rows)
    if (recounted.bytes_used(), recounted.count()) != (transaction.index.bytes_used(), transaction.index.count()):
        problems.append("the index's totals are not the sum of its rows")
    pins = read_pins(layout)[0]
    copies = transaction.index.read_json("pins")
    problems += [f"the pin {name!r} has lost its file" for name in copies.keys() - pins.keys()]
    problems += [f"the pin {name!r} has lost entries; warm it again" for name in pins if set(pins[name].keys) - on_disk]
    pinned = {key for pin in pins.values() for key in pin.keys}
    used = recounted.bytes_used() + layout.overhead_bytes()
    if used > transaction.budget > 0 and rows.keys() - pinned:
        problems.append(f"it holds {format_size(used)}, over its budget of {format_size(transaction.budget)}")
    return problems
