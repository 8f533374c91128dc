// Runs a kernel's LLVM IR on the host, one coroutine for each thread of a block. The instructions that threads run
// together follow the layouts in the PTX ISA and in AMD's CDNA manuals. Asynchronous work is done as late as it may
// be, and shared memory starts out as NaNs, so that a missing wait or barrier shows in the numbers.
#define _GNU_SOURCE
#undef _FORTIFY_SOURCE
#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <string.h>
#include <ucontext.h>

// A stack is no power of two long, so that the threads' frames do not all fall into the same sets of the host's cache.
enum { MOST_THREADS = 1024, STACK = (1 << 16) + 448, MOST_COPIES = 1024, SHARED = 228 << 10 };

typedef struct { void *to; const void *from; int size, read, group; } Copy;
typedef struct {
  jmp_buf place;
  int is_done, committed, copies;
  long instructions;  // that it has run for this block
  int exchanges;
  uint32_t offered[2][8];
} Thread;
typedef struct { int waiting, meetings; } Barrier;

_Alignas(1024) unsigned char shared_memory[SHARED];
long total_instructions, most_instructions;  // of the last launch: in all, and of any one thread
static Thread threads[MOST_THREADS];
static Copy pending[MOST_THREADS][MOST_COPIES];
static Barrier of_block, of_subgroups[MOST_THREADS / 32];
static char stacks[MOST_THREADS][STACK];
static jmp_buf scheduler;
static volatile int me;
static int block, count, shared_bytes;
static void (*entry)(void **);
static void **parameters;
static const char *fault;
static long progress;

static void yield(void) { if (!_setjmp(threads[me].place)) _longjmp(scheduler, 1); }
static void fail(const char *why) { fault = why; _longjmp(scheduler, 1); }

// Waits for the other threads of a group that has `size` of them, or fewer at the block's end.
static inline void meet(Barrier *barrier, int size) {
  int left = count - me / size * size, meeting = barrier->meetings;
  progress++;
  if (++barrier->waiting == (left < size ? left : size)) *barrier = (Barrier){0, meeting + 1};
  while (barrier->meetings == meeting) yield();
}

// Returns the slot in which each thread of the subgroup has offered its words.
static inline int exchange(const void *words, int bytes, int size) {
  int slot = threads[me].exchanges++ % 2;
  memcpy(threads[me].offered[slot], words, bytes);
  meet(&of_subgroups[me / size], size);
  return slot;
}
static const uint32_t *offer(int slot, int lane, int size) { return threads[me / size * size + lane].offered[slot]; }

static void start(void) {
  for (;;) {
    yield();
    entry(parameters);
    if (threads[me].copies) fail("a thread ends while its copies are in flight");
    threads[me].is_done = 1;
    progress++;
  }
}

const char *emulate(void (*kernel)(void **), int blocks, int block_threads, int bytes, void **given) {
  static int started;
  for (me = started; me < block_threads; started = ++me) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stacks[me], .ss_size = STACK};
    makecontext(&context, start, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
  entry = kernel, count = block_threads, shared_bytes = bytes, parameters = given, fault = NULL;
  total_instructions = most_instructions = 0;
  of_block = (Barrier){0};
  memset(of_subgroups, 0, sizeof of_subgroups);
  for (block = 0; block < blocks; block++) {
    memset(shared_memory, 0xFF, bytes + 1024);
    for (int n = 0; n < count; n++) {
      Thread *thread = &threads[n];
      thread->is_done = thread->committed = thread->copies = thread->exchanges = 0;
      thread->instructions = 0;
    }
    for (;;) {
      static int running, turn;
      static long before;
      running = 0, before = progress;
      for (turn = 0; turn < count && !fault; turn++) {
        me = block % 2 ? count - 1 - turn : turn;  // a race then loses in one order or the other
        if (threads[me].is_done) continue;
        running++;
        if (!_setjmp(scheduler)) _longjmp(threads[me].place, 1);
      }
      if (!fault && running && progress == before) fault = "some threads never reach a barrier";
      if (fault || !running) break;
    }
    for (int n = 0; n < 1024 && !fault; n++)
      if (shared_memory[bytes + n] != 0xFF) fault = "a write beyond the block's shared memory";
    if (fault) return started = 0, fault;
  }
  return NULL;
}

void emulated_work(int instructions) {
  total_instructions += instructions;
  if ((threads[me].instructions += instructions) > most_instructions) most_instructions = threads[me].instructions;
}

int emulated_thread(void) { return me; }
int emulated_block(void) { return block; }
void emulated_barrier(void) { meet(&of_block, MOST_THREADS); }

int emulated_butterfly(int members, int value, int distance, int last) {
  if (members != -1 || last != 31) fail("a shuffle of part of a warp");
  return *offer(exchange(&value, 4, 32), me % 32 ^ distance, 32);
}

int emulated_permute(int address, int value) { return *offer(exchange(&value, 4, 64), address / 4 % 64, 64); }

float emulated_exp2(float x) { return exp2f(x) < FLT_MIN ? 0 : exp2f(x); }  // denormals are flushed

void emulated_copy(void *to, const void *from, int read, int size) {
  Thread *thread = &threads[me];
  if ((uintptr_t)to % size || (uintptr_t)from % size) fail("an asynchronous copy is misaligned");
  if (thread->copies == MOST_COPIES) fail("too many copies in flight");
  memset(to, 0xFF, size);
  pending[me][thread->copies++] = (Copy){to, from, size, read, thread->committed};
}

void emulated_commit(void) { threads[me].committed++; }

void emulated_wait(int groups) {
  Thread *thread = &threads[me];
  int done = 0;
  for (; done < thread->copies && pending[me][done].group < thread->committed - groups; done++) {
    Copy copy = pending[me][done];
    memset(copy.to, 0, copy.size);
    memcpy(copy.to, copy.from, copy.read);
  }
  thread->copies -= done;
  memmove(pending[me], pending[me] + done, thread->copies * sizeof(Copy));
}

static float widen(uint16_t bits, int is_bf16) {
  // GCC has no _Float16 on x86 before version 12. An f16's fields, moved into an f32, give 2^-112 of its value.
  uint32_t special = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  uint32_t half = (uint32_t)(bits & 0x8000) << 16 | (uint32_t)(bits & 0x7fff) << 13 | special;
  union { uint32_t bits; float value; } wide = {is_bf16 ? (uint32_t)bits << 16 : half};
  return is_bf16 ? wide.value : wide.value * 0x1p112f;
}

// Threads 8i to 8i+7 name the rows of matrix i. Thread t gets elements 2(t%4) and 2(t%4)+1 of row t/4.
void emulated_ldmatrix(uint16_t *out, const uint16_t *row, int is_transposed) {
  if ((uintptr_t)row % 16) fail("a row of ldmatrix is misaligned");
  int slot = exchange(row, 16, 32), lane = me % 32;
  for (int n = 0; n < 8; n++) {
    int line = lane / 4, column = lane % 4 * 2 + n % 2;
    const uint16_t *elements = (const uint16_t *)offer(slot, n / 2 * 8 + (is_transposed ? column : line), 32);
    out[n] = elements[is_transposed ? line : column];
  }
}

// m16n8k16. `words` are the four registers of A and the two of B.
void emulated_mma(float *totals, const uint32_t *words, int is_bf16) {
  int slot = exchange(words, 24, 32), lane = me % 32;
  for (int n = 0; n < 4; n++) {
    int row = lane / 4 + n / 2 * 8, column = lane % 4 * 2 + n % 2;
    for (int k = 0; k < 16; k++) {
      const uint16_t *a = (const uint16_t *)offer(slot, row % 8 * 4 + k % 8 / 2, 32);
      const uint16_t *b = (const uint16_t *)offer(slot, column * 4 + k % 8 / 2, 32) + 8;
      totals[n] += widen(a[k / 8 * 4 + row / 8 * 2 + k % 2], is_bf16) * widen(b[k / 8 * 2 + k % 2], is_bf16);
    }
  }
}

// 16x16x16. `words` are the two registers of A and the two of B.
void emulated_mfma(float *totals, const uint32_t *words, int is_bf16) {
  int slot = exchange(words, 16, 64), lane = me % 64;
  for (int n = 0; n < 4; n++)
    for (int k = 0; k < 16; k++) {
      const uint16_t *a = (const uint16_t *)offer(slot, k / 4 * 16 + lane / 16 * 4 + n, 64);
      const uint16_t *b = (const uint16_t *)offer(slot, k / 4 * 16 + lane % 16, 64) + 4;
      totals[n] += widen(a[k % 4], is_bf16) * widen(b[k % 4], is_bf16);
    }
}

// An element of the matrix that a descriptor with the 128-byte swizzle stands for.
static float described(uint64_t descriptor, int is_transposed, int own, int k, int is_bf16) {
  int start = (descriptor & 0x3FFF) * 16, leading = (descriptor >> 16 & 0x3FFF) * 16, stride = (descriptor >> 32 & 0x3FFF) * 16;
  if (descriptor >> 62 != 1) fail("a descriptor without the 128-byte swizzle");
  int at = is_transposed ? own / 64 * leading + k / 8 * stride + k % 8 * 128 + own % 64 * 2
                         : own / 8 * stride + own % 8 * 128 + k * 2;
  at = (start + at - (uintptr_t)shared_memory) & 0x3FFFF;
  at ^= (at >> 7 & 7) << 4;
  if (at >= shared_bytes) fail("wgmma reads beyond the block's shared memory");
  return widen(*(uint16_t *)(shared_memory + at), is_bf16);
}

// m64nNk16, with N/2 totals in each thread.
void emulated_wgmma(float *totals, int length, uint64_t a, uint64_t b, int flips_a, int flips_b, int is_bf16) {
  for (int n = 0; n < length; n++) {
    int row = me % 128 / 32 * 16 + me % 32 / 4 + n % 4 / 2 * 8, column = n / 4 * 8 + me % 4 * 2 + n % 2;
    for (int k = 0; k < 16; k++)
      totals[n] += described(a, flips_a, row, k, is_bf16) * described(b, flips_b, column, k, is_bf16);
  }
}

// The same with A in four registers, in which each warp holds its 16 rows as it does for m16n8k16.
void emulated_wgmma_held(float *totals, int length, const uint32_t *words, uint64_t b, int flips_b, int is_bf16) {
  int slot = exchange(words, 16, 32);
  for (int n = 0; n < length; n++) {
    int row = me % 32 / 4 + n % 4 / 2 * 8, column = n / 4 * 8 + me % 4 * 2 + n % 2;
    for (int k = 0; k < 16; k++) {
      const uint16_t *a = (const uint16_t *)offer(slot, row % 8 * 4 + k % 8 / 2, 32);
      totals[n] += widen(a[k / 8 * 4 + row / 8 * 2 + k % 2], is_bf16) * described(b, flips_b, column, k, is_bf16);
    }
  }
}
