# A benchmark is a target named bench-<topic> that is added to BENCHMARKS. ARGS holds the harness's options.
RANKS ?= 2
ALONE = $(PY) -m
TOGETHER = OMP_NUM_THREADS=1 $(TORCHRUN) $(RANKS) -m

BENCHMARKS += bench-tensor-parallel
bench-tensor-parallel: $(PEERS)
	$(TOGETHER) benchmarks.tensor_parallel $(ARGS)

BENCHMARKS += bench-activation-memory
bench-activation-memory: $(PEERS)
	$(ALONE) benchmarks.activation_memory $(ARGS)
	$(TOGETHER) benchmarks.activation_memory $(ARGS)

BENCHMARKS += bench-kernel-speed
bench-kernel-speed: $(PEERS)
	$(ALONE) benchmarks.kernel_speed $(ARGS)

BENCHMARKS += bench-kernel-traffic
bench-kernel-traffic: $(READY)
	$(ALONE) benchmarks.kernel_traffic $(ARGS)

BENCHMARKS += bench-step-traffic
bench-step-traffic: $(READY)
	$(ALONE) benchmarks.step_traffic $(ARGS)

BENCHMARKS += bench-linear-loss
bench-linear-loss: $(PEERS)
	$(ALONE) benchmarks.linear_loss $(ARGS)

BENCHMARKS += bench-delta-net
bench-delta-net: $(READY)
	$(ALONE) benchmarks.delta_net $(ARGS)

BENCHMARKS += bench-llama-step
bench-llama-step: $(PEERS)
	$(ALONE) benchmarks.llama_step $(ARGS)

BENCHMARKS += bench-family-step
bench-family-step: $(READY)
	$(ALONE) benchmarks.family_step $(ARGS)

BENCHMARKS += bench-host-time
bench-host-time: $(READY)
	$(ALONE) benchmarks.host_time $(ARGS)

BENCHMARKS += bench-moe
bench-moe: $(PEERS)
	$(ALONE) benchmarks.moe $(ARGS)
	$(TOGETHER) benchmarks.moe $(ARGS)

BENCHMARKS += bench-moe-step
bench-moe-step: $(PEERS)
	$(ALONE) benchmarks.moe_step $(ARGS)

BENCHMARKS += bench-pipeline
bench-pipeline: $(READY)
	$(TOGETHER) benchmarks.pipeline $(ARGS)

BENCHMARKS += bench-data-parallel
bench-data-parallel: $(READY)
	$(TOGETHER) benchmarks.data_parallel $(ARGS)

BENCHMARKS += bench-handoff
bench-handoff: $(READY)
	$(TOGETHER) benchmarks.handoff $(ARGS)

BENCHMARKS += bench-full-sharding
bench-full-sharding: $(READY)
	$(TOGETHER) benchmarks.full_sharding $(ARGS)

BENCHMARKS += bench-checks
bench-checks: $(READY)
	$(TOGETHER) benchmarks.checks $(ARGS)

BENCHMARKS += bench-checkpoint
bench-checkpoint: $(READY)
	$(TOGETHER) benchmarks.checkpoint $(ARGS)

BENCHMARKS += bench-object-storage
bench-object-storage: $(READY) $(SEAWEEDFS)
	$(TOGETHER) benchmarks.object_storage $(ARGS)

BENCHMARKS += bench-generation
bench-generation: $(READY)
	$(ALONE) benchmarks.generation $(ARGS)

BENCHMARKS += bench-overlap
bench-overlap: $(READY)
	$(TOGETHER) benchmarks.overlap $(ARGS)

BENCHMARKS += bench-fp8
bench-fp8: $(PEERS)
	$(ALONE) benchmarks.fp8 $(ARGS)

BENCHMARKS += bench-data
bench-data: $(PEERS)
	$(ALONE) benchmarks.data $(ARGS)

# One at a time, even under make -j. A failure does not stop the others.
bench:
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(BENCHMARKS) bench-summary

bench-summary: $(READY)
	@$(ALONE) benchmarks.summary $(ARGS)

gpu-check: $(PEERS)
	@$(PY) -m benchmarks.gpu_check $(ARGS)
