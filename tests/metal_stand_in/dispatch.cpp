// Runs a Metal grid one threadgroup at a time, with a coroutine for each thread. The kernels are
// compiled to report each load and store here.
#include <ucontext.h>

using Kernel = void (*)(void** arguments, const unsigned* position);

struct Buffer {
  const char* begin;
  const char* end;
  bool is_writable;
};

// This library's own memory: the threads' stacks, threadgroup memory and constants.
extern __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace {

constexpr unsigned kMaxThreads = 64;

struct Thread {
  ucontext_t context;
  unsigned position[3];
  char stack[1 << 15];
};

Thread threads[kMaxThreads], *current;
ucontext_t scheduler;
Kernel kernel;
void** arguments;
const Buffer *buffers, *buffers_end;
const char* fault;
unsigned waiting;

void start() { kernel(arguments, current->position); }

void check(const char* address, unsigned bytes, bool is_store) {
  if (address >= __ehdr_start && address < _end) return;
  for (const Buffer* buffer = buffers; buffer != buffers_end; ++buffer) {
    const bool is_inside = address >= buffer->begin && address + bytes <= buffer->end;
    if (is_inside && (buffer->is_writable || !is_store)) return;
  }
  fault = is_store ? "a store is out of bounds" : "a load is out of bounds";
  setcontext(&scheduler);
}

void run_threadgroup(unsigned first, unsigned count, unsigned y, unsigned z) {
  for (unsigned number = 0; number < count; ++number) {
    Thread& thread = threads[number];
    thread.position[0] = first + number, thread.position[1] = y, thread.position[2] = z;
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.context.uc_link = &scheduler;
    makecontext(&thread.context, start, 0);
  }
  do {
    waiting = 0;
    for (current = threads; current != threads + count && !fault; ++current) {
      swapcontext(&scheduler, &current->context);
    }
    if (waiting && waiting != count && !fault) fault = "some threads miss a barrier";
  } while (waiting && !fault);
}

}  // namespace

#define ON_ACCESS(bytes)                                                         \
  extern "C" void __sanitizer_cov_load##bytes(char* at) { check(at, bytes, 0); } \
  extern "C" void __sanitizer_cov_store##bytes(char* at) { check(at, bytes, 1); }
ON_ACCESS(1)
ON_ACCESS(2)
ON_ACCESS(4)
ON_ACCESS(8)
ON_ACCESS(16)

extern "C" void wait_at_barrier() {
  ++waiting;
  swapcontext(&current->context, &scheduler);
}

// Returns what went wrong, or null. As in Metal, the last threadgroup of a row may be narrower.
extern "C" const char* dispatch(Kernel function, void** bound, const Buffer* ranges, unsigned count,
                                const unsigned* grid, unsigned width) {
  kernel = function, arguments = bound, buffers = ranges, buffers_end = ranges + count;
  fault = width > kMaxThreads ? "the threadgroup is too wide for the stand-in" : nullptr;
  for (unsigned z = 0; z < grid[2]; ++z) {
    for (unsigned y = 0; y < grid[1]; ++y) {
      for (unsigned x = 0; x < grid[0] && !fault; x += width) {
        run_threadgroup(x, grid[0] - x < width ? grid[0] - x : width, y, z);
      }
    }
  }
  return fault;
}
