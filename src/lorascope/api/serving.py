import os
import secrets
import signal
import socket
import threading
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lorascope.adapters import Adapter
from lorascope.api.inputs import require_data
from lorascope.api.training_overlap import read_training_images
from lorascope.api.victims import check_outputs_disjoint, load_victim, resolve_classes, select_held_out
from lorascope.data import read_unlabelled_pool
from lorascope.errors import LorascopeError, import_extra
from lorascope.extraction.clients import fingerprint_key
from lorascope.extraction.defences.base import MIN_CALIBRATION_IMAGES
from lorascope.extraction.defences.chain import (
    DefenceChoices,
    chain_defences,
    get_watermark_directories,
    require_supported_modality,
    requires_key,
)
from lorascope.extraction.defences.key import load_defence_key
from lorascope.records import Recorder, ServeRecord
from lorascope.runtime.progress import log
from lorascope.runtime.urls import is_loopback
from lorascope.settings import Compute, ServerConfig

KEYS_VARIABLE = "LORASCOPE_SERVE_KEYS"
MIN_KEY_LENGTH = 16
# Docker sends SIGKILL 10 seconds after SIGTERM, and the record must be written before that.
SHUTDOWN_TIMEOUT_SECONDS = 5


def serve(
    adapter: str | Path | Adapter,
    *,
    defence: DefenceChoices = None,
    calibration: str | Path | None = None,
    classes: str | Path | None = None,
    base: str | None = None,
    compute: Compute | None = None,
    **serving: Any,
) -> ServeRecord:
    """Serve an image or text classifier until SIGINT or SIGTERM. Arguments not listed are as for `extract`.

    API keys come from LORASCOPE_SERVE_KEYS, separated by commas. The defences' key is LORASCOPE_DEFENCE_KEY, or else
    one that is generated once and stored in the user's state directory. With `calibration`, each key's queries are
    monitored for extraction. With API keys, `/metrics` requires the token in LORASCOPE_METRICS_TOKEN.

    Args:
        adapter: An adapter, its path or Hub id, or a full model's directory.
        defence: An object or `name:setting=value` string, or a sequence of them to apply in order.
        **serving: Fields of `ServerConfig`, such as `host`, `port`, `quota`, `throttle` and `access_log`.

    Returns:
        The counts of served and refused requests and the flagged keys, after shutdown.
    """
    uvicorn = import_extra("uvicorn", "serve")
    import_extra("fastapi", "serve")
    import_extra("prometheus_client", "serve")
    from lorascope.extraction.server.access_control import METRICS_TOKEN_VARIABLE
    from lorascope.extraction.server.app import create_app
    from lorascope.extraction.server.connections import create_protocol, raise_descriptor_limit

    config = ServerConfig().copy_with(**serving)
    keys = _read_api_keys(config.host)
    metrics_token = os.environ.get(METRICS_TOKEN_VARIABLE, "").strip()
    if metrics_token and (not _is_valid_key(metrics_token) or metrics_token in keys):
        raise LorascopeError(
            f"Expected >= {MIN_KEY_LENGTH} ASCII characters in {METRICS_TOKEN_VARIABLE}, different from every API key."
        )
    chain, defence_label = chain_defences(defence)
    watermark_directories = get_watermark_directories(chain)
    if None in watermark_directories:
        raise LorascopeError("A watermark cannot be verified without its samples; use watermark:marks=DIRECTORY.")
    recorder = Recorder(serving=config, defence=chain)
    counts = Counter(requests=0, pictures=0, refused=0)
    if calibration:
        require_data(calibration)
    with _bind_socket(config.host, config.port) as listener:
        local = load_victim(adapter, base, compute, recorder, cache=False)
        modality = local.victim.modality
        require_supported_modality(chain, modality)
        training_images = read_training_images(adapter)
        inputs = recorder.add_input(read_unlabelled_pool(modality, calibration)).inputs if calibration else ()
        held_out = select_held_out(inputs, training_images, recorder)
        if len(held_out) < MIN_CALIBRATION_IMAGES:
            requirement = f">= {MIN_CALIBRATION_IMAGES} {modality}s in `calibration`, got {len(held_out)}"
            if config.throttle is not None:
                raise LorascopeError(f"`throttle` depends on the stream monitor, which needs {requirement}; add more.")
            recorder.skip("the stream monitor", f"It needs {requirement}.")
        check_outputs_disjoint([*watermark_directories, config.access_log], [*local.paths, calibration, classes])
        notes = training_images.describe_overlap("calibration", held_out)
        for note in notes:
            log.warning(note)
        secret = load_defence_key() if requires_key(chain) else b""
        names = resolve_classes(local.victim, classes, recorder)
        victim = replace(local.victim, classes=names, calibration=held_out, key=secret)
        local.model.pack_weights(merge=victim.predict_second is None)
        served = chain.wrap(victim, secrets.randbits(32)) if chain else victim
        app = create_app(served, keys, config, counts, metrics_token)
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v2/models/{config.name}/infer"
        uvicorn_config = uvicorn.Config(
            app,
            log_level="warning",
            http=create_protocol(raise_descriptor_limit()),
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        )
        server = uvicorn.Server(uvicorn_config)
        with suppress(KeyboardInterrupt), ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # uvicorn raises the signal again after its shutdown, and the default handler would end the process.
                stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, server.handle_exit))
            if keys:
                log.info("The API keys' fingerprints, in order: %s", ", ".join(map(fingerprint_key, keys)))
            log.info("Serving at %s with %s; Ctrl-C stops it", url, defence_label or "no defence")
            server.run([listener])
    return ServeRecord(
        adapter=str(adapter),
        url=url,
        modality=modality,
        defence=defence_label,
        flagged_keys=tuple(app.state.flagged_clients),
        notes=notes,
        **counts,
        **recorder.finish(),
    )


def _is_valid_key(key: str) -> bool:
    return len(key) >= MIN_KEY_LENGTH and key.isascii()


def _read_api_keys(host: str) -> list[str]:
    keys = os.environ.get(KEYS_VARIABLE, "").replace(",", " ").split()
    if not keys and not is_loopback(host):
        raise LorascopeError(f"`host` '{host}' is not a loopback address; set an API key in {KEYS_VARIABLE} first.")
    if not all(map(_is_valid_key, keys)):
        raise LorascopeError(f"Expected >= {MIN_KEY_LENGTH} ASCII characters in each key of {KEYS_VARIABLE}.")
    return keys


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise LorascopeError(f"Port {port} of {host} cannot be bound ({error.strerror}); change `port`.") from error
