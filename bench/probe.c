// Prints the machine's peak fp32 GFLOP/s, streaming-read GB/s and int8 GOP/s on OMP_NUM_THREADS
// threads. Each is the best of many short trials: a limit should not include the neighbours' noise.

#define _GNU_SOURCE
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

// CHAINS independent multiply-adds hide the unit's latency and still fit the register file.
#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, CHAINS = 24 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, CHAINS = 12 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, CHAINS = 24 };
#else
enum { VECTOR_BYTES = 16, CHAINS = 12 };
#endif
enum { LANES = VECTOR_BYTES / 4, PER_LINE = 64 / VECTOR_BYTES, HUGE_PAGE = 2 << 20 };

typedef float vec __attribute__((vector_size(VECTOR_BYTES)));

// Volatile, so that the compiler can neither fold the loops nor drop their results.
static volatile float opaque = 0.5f;

static void keep(vec v) {
  volatile vec sink = v;
  (void)sink;
}

static double fma_gflops(void) {
  const long rounds = 8000000;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const vec scale = (vec){0} + opaque, shift = (vec){0} + opaque;
    vec chain[CHAINS];
    for (int c = 0; c < CHAINS; c++) chain[c] = (vec){0} + opaque;
    for (long r = 0; r < rounds; r++) {
#pragma GCC unroll 24
      for (int c = 0; c < CHAINS; c++) chain[c] = chain[c] * scale + shift;
    }
    for (int c = 0; c < CHAINS; c++) keep(chain[c]);
  }
  return 2e-9 * LANES * CHAINS * rounds * omp_get_max_threads() / (omp_get_wtime() - start);
}

// Adds four products of bytes to each lane, in the fewest instructions that the processor has.
#if defined(__AVX512VNNI__)
#define ADD_PRODUCTS(sum, a, b) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(__AVXVNNI__)
#define ADD_PRODUCTS(sum, a, b) __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#elif defined(__AVX2__)
#define ADD_PRODUCTS(sum, a, b)                                           \
  vec pairs;                                                              \
  __asm__("vpmaddubsw %3, %2, %1\nvpmaddwd %3, %1, %1\nvpaddd %1, %0, %0" \
          : "+v"(sum), "=&v"(pairs)                                       \
          : "v"(a), "v"(b))
#elif defined(__ARM_FEATURE_DOTPROD)
#define ADD_PRODUCTS(sum, a, b) __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b))
#endif

static double int8_gops(void) {
#if defined(ADD_PRODUCTS)
  const long rounds = 4000000;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const vec a = (vec){0} + opaque, b = (vec){0} + opaque;
    vec chain[CHAINS];
    for (int c = 0; c < CHAINS; c++) chain[c] = (vec){0} + opaque;
    for (long r = 0; r < rounds; r++) {
#pragma GCC unroll 24
      for (int c = 0; c < CHAINS; c++) {
        ADD_PRODUCTS(chain[c], a, b);
      }
    }
    for (int c = 0; c < CHAINS; c++) keep(chain[c]);
  }
  return 2e-9 * VECTOR_BYTES * CHAINS * rounds * omp_get_max_threads() / (omp_get_wtime() - start);
#else
  return 0;
#endif
}

// Each thread walks `streams` regions at once, which keeps more cache misses in flight than one.
static double read_gb_per_second(const vec* buffer, size_t share, int streams) {
  // An odd number of lines apart, so that the streams fall in different cache sets.
  const size_t stride = ((share / streams / PER_LINE - 1) | 1) * PER_LINE;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const vec* mine = buffer + share * omp_get_thread_num();
    vec sum[PER_LINE] = {0};
    for (size_t i = 0; i < stride; i += PER_LINE)
      for (int s = 0; s < streams; s++)
        for (int v = 0; v < PER_LINE; v++) sum[v] += mine[s * stride + i + v];
    for (int v = 0; v < PER_LINE; v++) keep(sum[v]);
  }
  const double bytes = (double)sizeof(vec) * stride * streams * omp_get_max_threads();
  return 1e-9 * bytes / (omp_get_wtime() - start);
}

int main(void) {
  // 1 GiB, or 32 MiB a thread if that is more: well beyond the last-level cache either way.
  const size_t threads = omp_get_max_threads();
  const size_t share_bytes = (threads < 32 ? 512 / threads : 16) * HUGE_PAGE;
  const size_t share = share_bytes / sizeof(vec);
  vec* buffer = aligned_alloc(HUGE_PAGE, share_bytes * threads);
  if (!buffer) return perror("probe"), 1;
#ifdef MADV_HUGEPAGE
  madvise(buffer, share_bytes * threads, MADV_HUGEPAGE);
#endif
  // The reader touches its pages first, which places them on its own memory node.
#pragma omp parallel
  for (size_t i = 0; i < share; i++) buffer[share * omp_get_thread_num() + i] = (vec){0} + 1.0f;

  double gflops = 0, bandwidth = 0, gops = 0;
  for (int trial = 0; trial < 40; trial++) {
    const double arithmetic = fma_gflops(), integers = int8_gops();
    const double reads = read_gb_per_second(buffer, share, 1 << (trial % 4));
    if (arithmetic > gflops) gflops = arithmetic;
    if (integers > gops) gops = integers;
    if (reads > bandwidth) bandwidth = reads;
  }
  printf("%.1f %.1f %.1f\n", gflops, bandwidth, gops);
  free(buffer);
  return 0;
}
