#!/usr/bin/env bash
# Builds without a network, then tests and times both GPU backends, in eight minutes at most.
# With REHEARSE=1 it goes through the same steps on the CPU, on emulated kernels.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=${OUT:-build/gpu-check}
site=$PWD/build/gpu-check-site
mkdir -p "$out"
left() { echo $((SECONDS < 465 ? 470 - SECONDS : 5)); }

selection="not cpu-"
timed="gpu and not cpu"
rehearse=()
if [ "${REHEARSE:-}" = 1 ]; then
  selection="emulated and (golden or is_still_called)"
  timed="$timed and (ops or bfloat16)"
  rehearse=(--rehearse)
  export TRITON_INTERPRET=1
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "torch finds no GPU. To try this command without one: make gpu-check REHEARSE=1" >&2
  exit 1
fi

DASS_CPU=1 DASS_CUDA=1 "$python" -m pip install --quiet --no-index --no-build-isolation --no-deps \
  --upgrade --target "$site" . || exit 1
# The checkout's Python is what runs, and modules in it would shadow the ones just built.
cp --remove-destination "$site"/dass_kernels/_*.so dass_kernels/
export PYTHONPATH=$site

# Triton compiles a kernel for each width that the tests draw, so use every core.
workers=$(($(nproc) < 12 ? $(nproc) : 12))
status=0
OMP_NUM_THREADS=1 timeout --signal=INT --kill-after=5 $(($(left) * 6 / 10)) "$python" -m pytest -q -n "$workers" \
  tests/kernels --ignore=tests/kernels/test_{compile,cpu}.py tests/replay tests/stack/test_{adam,steps}.py \
  -m "not without_gpu" -k "$selection" > "$out/tests.log" 2>&1 || status=1
tail -n 25 "$out/tests.log"

rm -f "$out/table.md"
timeout --signal=INT --kill-after=5 "$(left)" "$python" -m pytest -q benchmarks --benchmark \
  -k "$timed" --table "$out/table.md" --benchmark-json "$out/benchmark.json" \
  "${rehearse[@]}" > "$out/benchmarks.log" 2>&1 || status=1
printf '\nTests: %s\n\nBenchmarks: %s\n' "$(tail -n 1 "$out/tests.log")" \
  "$(tail -n 1 "$out/benchmarks.log")" >> "$out/table.md"
cat "$out/table.md"
echo "Took $SECONDS s. The table is $out/table.md."
exit $status
