"""The root object of a router's process. It needs no Ray: `launch/deployment.py` adds that."""

from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.engine.build import start_engine
from moeray.engine.device_thread import DeviceThread
from moeray.engine.engine import Engine
from moeray.engine.overlap import Overlap
from moeray.engine.scheduler import SchedulerStats
from moeray.errors import MoerayError, Refused, Unavailable
from moeray.kernels.interface import AnyBackend
from moeray.machine import release_freed_memory
from moeray.model.decoder import Decoder
from moeray.model.moe_layers import MoELayers
from router_service.dispatch.dispatcher import Dispatcher
from router_service.dispatch.pool import Pool
from router_service.dispatch.routing_table import RoutingTable
from router_service.loading import LanguageModel, load_model
from router_service.metrics.engine import EngineMetrics
from router_service.metrics.pool import PoolMetrics
from router_service.metrics.registry import Registry
from router_service.metrics.requests import RequestMetrics
from router_service.planning.plan import Plan
from router_service.service.admin import AdminService
from router_service.service.admission import Admission
from router_service.service.generation import GenerationService
from router_service.service.layer_batcher import LayerBatcher
from router_service.service.layers import LayerService
from router_service.service.workers import WorkerThreads
from router_service.settings import Settings


class Router:
    """The model without its experts, the dispatcher that reaches those, and the services on top.

    The APIs call `generation`, `layers` and `admin`.
    """

    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        backend: AnyBackend,
        pool: Pool,
        pinned: PinnedCheckpoint,
    ) -> None:
        """It loads its weights before it waits for the pool, so that both load at the same time."""
        spec, max_rows = plan.model.spec, settings.step_tokens
        self.plan = plan
        self.settings = settings
        model = load_model(plan, backend, pinned)

        self.registry = registry = Registry()
        self.pool_metrics = PoolMetrics(registry, spec.moe_layers, spec.experts.count)
        self.request_metrics = RequestMetrics(registry)
        engine_metrics = EngineMetrics(registry, self._scheduler_stats)
        registry.gauge(
            "routers_wanted", "Routers that should be running.", lambda: plan.pool.routers
        )

        self.routing_table = RoutingTable(
            pool.first_table(), spec.experts, self.pool_metrics, settings.failover_timeout
        )
        other_routers_work = (plan.pool.routers - 1) * max_rows * spec.experts.top_k
        experts = Dispatcher(
            self.routing_table, pool, backend, self.pool_metrics, other_routers_work
        )
        self.admission = Admission(
            settings.max_running + settings.max_waiting, self.request_metrics.record_refusal
        )
        self._workers = WorkerThreads()

        self._generation: GenerationService | None = None
        self._layers: LayerService | None = None
        if isinstance(model, LanguageModel):
            engine = self._start_engine(model.decoder, experts, pool, engine_metrics)
            self._generation = GenerationService(
                model.input_processor, engine, self.admission, self.request_metrics, self._workers
            )
            layers = MoELayers(model.decoder.moe_blocks, model.decoder.workspace)
            self._layers = self._layer_service(layers, experts, engine)
        elif isinstance(model, MoELayers):
            self._layers = self._layer_service(model, experts, DeviceThread())
        else:
            self.admission.problem = str(model)

        self.admin = AdminService(
            plan=plan,
            router_kernels=backend.name,
            settings=settings,
            admission=self.admission,
            scheduler_stats=self._scheduler_stats,
            pool=pool,
            routing_table=self.routing_table,
            pool_metrics=self.pool_metrics,
            request_metrics=self.request_metrics,
        )
        release_freed_memory()

    @property
    def generation(self) -> GenerationService:
        if self._generation is None:
            raise self._why_missing()
        return self._generation

    @property
    def layers(self) -> LayerService:
        if self._layers is None:
            raise self._why_missing()
        return self._layers

    @property
    def thread(self) -> DeviceThread | None:
        """The thread that runs the model, if there is a model."""
        return self._layers.batcher.thread if self._layers else None

    def _start_engine(
        self, decoder: Decoder, experts: Dispatcher, pool: Pool, metrics: EngineMetrics
    ) -> Engine:
        def has_actors_elsewhere() -> bool:
            return not all(map(pool.shares_cores, self.routing_table.view.table.actors))

        overlap = Overlap(self.settings.micro_batches, has_actors_elsewhere, metrics.record_step)
        on_gpu = self.plan.router_on_gpu
        return start_engine(
            decoder, experts, self.settings, on_gpu, overlap, metrics.record_preemption
        )

    def _layer_service(
        self, layers: MoELayers, experts: Dispatcher, thread: DeviceThread
    ) -> LayerService:
        batcher = LayerBatcher(layers, experts, thread, self.settings.step_tokens)
        return LayerService(self.plan.model.spec, batcher, self.admission, self._workers)

    def _why_missing(self) -> MoerayError:
        if self.admission.problem:
            return Unavailable(self.admission.problem)
        return Refused("This server has a single layer. It answers only Forward and RunExperts.")

    def _scheduler_stats(self) -> SchedulerStats:
        if self._generation is None:
            return SchedulerStats()
        return self._generation.engine.core.scheduler.stats()
