"""Puts a router together from its parts. Nothing here needs Ray."""

import logging
import math
from pathlib import Path

from moeray.checkpoint.pinned import CheckpointChanged, PinnedCheckpoint
from moeray.checkpoint.tensors import ServedCheckpoint
from moeray.engine.cache.pages import PageAllocator
from moeray.engine.cache.sizing import cache_bytes
from moeray.engine.engine import Engine
from moeray.engine.scheduler import Scheduler
from moeray.kernels.interface import AnyBackend
from moeray.machine import GIB, release_freed_memory
from moeray.model.decoder import Decoder
from moeray.model.moe import MoEBlock
from moeray.model.overlap import Overlap
from moeray.model.spec import ModelSpec
from moeray.model.warm_up import Echo, warm_up, warm_up_mixer
from moeray.model.weights import load_blocks, load_weights
from moeray.text.grammars import Grammars
from moeray.text.input_processor import InputProcessor, read_sampling_defaults
from moeray.text.tokenizer import Tokenizer
from router_service.dispatch.dispatcher import Dispatcher
from router_service.dispatch.routing_table import RoutingTable
from router_service.metrics.pool import PoolMetrics
from router_service.metrics.registry import Registry
from router_service.metrics.requests import RequestMetrics
from router_service.planning.plan import Plan
from router_service.router import Admin, Pool
from router_service.service.admission import Admission
from router_service.service.generation import Service
from router_service.service.layer_batcher import Mixing
from router_service.settings import Settings

logger = logging.getLogger(__name__)

_ROWS_PER_EXPERT = 32
_LOADED_BEFORE = "a router has loaded"


def assemble(
    plan: Plan, settings: Settings, backend: AnyBackend, pool: Pool, pinned: PinnedCheckpoint
) -> Admin:
    """The pool is waited for last, so that both sides load at the same time."""
    spec, rows, registry, problem = plan.model.spec, settings.step_tokens, Registry(), None
    try:
        mixer, decoder, input_processor = _load_model(plan, backend, pinned, rows)
        pinned.findings[_LOADED_BEFORE] = "yes"
    except CheckpointChanged as error:
        if plan.pool.routers > 1 or not pinned.findings.get(_LOADED_BEFORE):
            raise
        # Nobody else could tell clients why, so a sole router comes back without its model.
        logger.error("The router refuses all requests. %s", error)
        mixer = MoEBlock(spec, [], backend, Echo(spec.experts.count), rows)
        decoder, input_processor, problem = None, None, str(error)

    metrics = PoolMetrics(registry, spec.moe_layers, spec.experts.count)
    routing_table = RoutingTable(
        pool.first_table(), spec.experts, metrics, settings.failover_timeout
    )
    others_steps = (plan.pool.routers - 1) * rows * spec.experts.top_k
    mixer.experts = Dispatcher(routing_table, pool, metrics, others_steps)
    if decoder:
        steps = registry.counter("steps", "Steps that the engine has run.", "micro_batches")
        decoder.overlap = Overlap(
            settings.micro_batches,
            could_pay=lambda: not all(map(pool.shares_cores, routing_table.view.table.actors)),
            on_step=lambda count: steps.labels(count).inc(),
        )
    release_freed_memory()
    engine = Engine(decoder, _new_scheduler(plan, settings, registry))

    registry.gauge("routers_wanted", "Routers that should be running.", lambda: plan.pool.routers)
    refusals = registry.counter("requests_refused", "Requests refused because the queue was full.")
    admission = Admission(settings.max_running + settings.max_waiting, refusals.inc)
    admission.problem = problem
    mixing = Mixing(mixer, engine.call, rows)
    service = Service(spec, input_processor, engine, admission, RequestMetrics(registry), mixing)
    return Admin(plan, backend.name, settings, service, pool, routing_table, registry, metrics)


def _load_model(
    plan: Plan, backend: AnyBackend, pinned: PinnedCheckpoint, rows: int
) -> tuple[MoEBlock, Decoder | None, InputProcessor | None]:
    """A saved layer has only a mixer."""
    spec = plan.model.spec
    pinned.require()
    checkpoint = ServedCheckpoint(pinned)
    blocks = load_blocks(checkpoint, spec, backend)
    weights = load_weights(checkpoint, spec, backend) if isinstance(spec, ModelSpec) else None
    checkpoint.confirm()
    mixer = MoEBlock(spec, blocks, backend, Echo(spec.experts.count), rows)
    if weights is None or not isinstance(spec, ModelSpec):
        warm_up_mixer(mixer, backend, rows)
        return mixer, None, None
    with pinned.metadata_folder() as folder:
        input_processor = _new_preparer(plan, spec, folder)
    decoder = Decoder(spec, weights, backend, mixer, plan.cache)
    warm_up(decoder, backend, rows)
    return mixer, decoder, input_processor


def _new_preparer(plan: Plan, spec: ModelSpec, folder: Path) -> InputProcessor:
    tokenizer = Tokenizer(folder)
    grammars, defaults = Grammars(tokenizer, spec.vocab_size), read_sampling_defaults(folder)
    sizes = spec.vocab_size, plan.cache.positions, len(spec.moe_layers) * spec.experts.top_k
    return InputProcessor(tokenizer, grammars, defaults, *sizes)


def _new_scheduler(plan: Plan, settings: Settings, registry: Registry) -> Scheduler:
    pages = PageAllocator(plan.cache.pages, _kept_pages(plan, settings))
    preemptions = registry.counter("num_preemptions", "Requests put back for want of KV pages.")
    scheduler = Scheduler(
        pages,
        settings.step_tokens,
        settings.max_running,
        preemptions.inc,
        settings.speculation,
        settings.prompt_tokens_beside_streams or _enough_tokens(plan),
    )
    registry.gauge("num_requests_running", "Requests in the step.", lambda: len(scheduler.running))
    registry.gauge("num_requests_waiting", "Requests in the queue.", lambda: len(scheduler.waiting))
    registry.gauge("kv_cache_usage_perc", "Share of KV pages in use, 0 to 1.", lambda: pages.usage)
    return scheduler


def _enough_tokens(plan: Plan) -> int | None:
    """With this many a CPU is bound by arithmetic, so more would only keep streams waiting."""
    experts = plan.model.spec.experts
    return None if plan.router_on_gpu else _ROWS_PER_EXPERT * experts.count // experts.top_k


def _kept_pages(plan: Plan, settings: Settings) -> int:
    """A GPU's KV cache has its memory anyway. On the host, each page that is kept takes more."""
    spec, itemsize = plan.model.spec, plan.model.precision.itemsize
    if not (settings.prefix_cache and isinstance(spec, ModelSpec)):
        return 0
    gib = settings.prefix_cache_gib or (math.inf if plan.router_on_gpu else 1)
    page_bytes = cache_bytes(spec, itemsize, dict.fromkeys(spec.windows, 1))
    return int(min(gib * GIB / page_bytes, max(plan.cache.pages.values())))
