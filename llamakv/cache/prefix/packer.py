"""`Packer`, the steps with which one model's KV is packed, and how a cache directory remembers that.

`llamakv/calibration.py` measures the steps. This module loads numpy only when something is packed.
"""

import json
from dataclasses import asdict, dataclass, replace

from llamakv.cache import kinds
from llamakv.cache.prefix.identity import Identity
from llamakv.cache.prefix.segment_header import SegmentHeader
from llamakv.cache.store.entry import Payload, Record, make_key, map_file, parse, read_header
from llamakv.cache.store.layout import CacheLayout, JsonDocument
from llamakv.cache.store.transaction import Transaction

_CALIBRATIONS = "calibrations"
# Identities that agree in these settings share a calibration.
DECIDING_SETTINGS = ("weights", "key type", "value type", "memory")
_FAMILIES_WITH_RANGES = ("dense", "window", "hybrid")
_FLOAT_TYPES = ("f32", "f16", "bf16")


@dataclass(frozen=True)
class Calibration:
    """What was measured on a model. A loss is the mean KL divergence of the tokens after a prompt."""

    key_step: float
    value_step: float
    ratio: float
    loss: float
    allowed_loss: float


@dataclass(frozen=True)
class Packer:
    """Packs the ranges of one identity, or says why it leaves them as they are."""

    identity: Identity
    calibration: Calibration | None = None
    obstacle: str = ""
    """Why nothing is packed, or else the empty string."""

    def pack(self, payload: Payload, start: int) -> Payload:
        """Return the packed form of a range that begins at `start`, or `payload` if that cannot or must not be made."""
        from llamakv.cache.prefix.packing import pack

        if self.obstacle or self.calibration is None:
            return payload
        family = self.identity.settings["memory"]
        return pack(payload, family, start, self.calibration.key_step, self.calibration.value_step)

    @property
    def description(self) -> str:
        """One line with the steps, the ratio and the loss."""
        name, measured = self.identity.name, self.calibration
        if self.obstacle or measured is None:
            return f"{name} is not packed: {self.obstacle}"
        return (
            f"{name} packs {measured.ratio:.2f}x at steps of {measured.key_step:.3f} for K and "
            f"{measured.value_step:.3f} for V, with a mean KL of {measured.loss:.4f} "
            f"where {measured.allowed_loss:.4f} is allowed"
        )


def known_packer(settings: JsonDocument, identity: Identity) -> Packer | None:
    """Return an identity's packer, given a directory's settings, or None if its model must be calibrated first."""
    if "exact" in identity.settings:
        return Packer(identity, obstacle="exact mode allows no loss")
    if identity.settings.get("memory") not in _FAMILIES_WITH_RANGES:
        return Packer(identity, obstacle="its state has no KV for each token")
    if not any(identity.settings.get(name) in _FLOAT_TYPES for name in ("key type", "value type")):
        return Packer(identity, obstacle="its KV is quantized already")
    try:
        stored = settings[_CALIBRATIONS][_calibration_key(identity)]
        return calibrated_packer(identity, Calibration(**{name: float(value) for name, value in stored.items()}))
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def calibrated_packer(identity: Identity, calibration: Calibration) -> Packer:
    """Return the packer that a calibration allows. It packs nothing if even the finest step has lost too much."""
    packer = Packer(identity, calibration)
    if calibration.loss <= calibration.allowed_loss:
        return packer
    losses = f"{calibration.loss:.4f} where {calibration.allowed_loss:.4f} is allowed"
    return replace(packer, obstacle=f"even the finest step gives a mean KL of {losses}")


def pack_stored(layout: CacheLayout, settings: JsonDocument, record: Record) -> Payload | None:
    """Return the packed payload of a range's file, or None if it is to stay as it is. Raise DamagedError or OSError."""
    identity = Identity.from_record(read_header(layout.entry(record.owner)).record)
    packer = known_packer(settings, identity) if identity else None
    header, path = SegmentHeader.unpack(record.note), layout.entry(record.key)
    if packer is None or packer.obstacle or header is None or read_header(path).is_packed:
        return None
    _, payload = parse(map_file(path))
    packed = packer.pack(payload, header.start)
    return None if packed is payload else packed


def remember(transaction: Transaction, identity: Identity, calibration: Calibration) -> None:
    """Keep a calibration in the directory's settings, where eviction and `clear` leave it alone."""
    known = transaction.settings.get(_CALIBRATIONS, {})
    transaction.update_settings(**{_CALIBRATIONS: known | {_calibration_key(identity): asdict(calibration)}})


def _calibration_key(identity: Identity) -> str:
    return make_key(kinds.MODEL, json.dumps([identity.settings.get(name) for name in DECIDING_SETTINGS]).encode())
