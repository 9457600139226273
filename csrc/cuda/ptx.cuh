// One named wrapper for each PTX instruction. No toolkit header is needed, so NVRTC alone builds
// this.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// An address in the block's shared memory.
using Smem = u32;

constexpr u32 kWarpThreads = 32;
constexpr u32 kAllLanes = 0xFFFFFFFF;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

namespace ptx {

// Byte i of the result is the byte of {high, low} that nibble i of `selector` numbers. Unlike
// __byte_perm, this spends no instruction on clearing each nibble's top bit.
__device__ inline u32 permute(u32 low, u32 high, u32 selector) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// value & mask | other
__device__ inline u32 mask_and_merge(u32 value, u32 mask, u32 other) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(value), "r"(mask), "r"(other));
  return result;
}

// Kept whole, so that a base which all lanes share can be added by the load itself.
__device__ inline u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ inline u32 round_to_bf16_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The approximations are far finer than BF16. A very negative x gives -0, as x / infinity.
__device__ inline float silu(float x) {
  float power, inverse;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.44269504f * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(__fadd_rn(1, power)));
  return x * inverse;
}

__device__ inline u32 load_word(Smem from) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(from) : "memory");
  return word;
}

__device__ inline u32 load_half_word(Smem from) {
  u32 half_word;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(half_word) : "r"(from) : "memory");
  return half_word;
}

__device__ inline uint4 load_vector(Smem from) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from)
               : "memory");
  return v;
}

// Reads L2, since another SM's writes do not reach this one's L1.
__device__ inline float4 load_past_l1(const float4* from) {
  float4 v;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w)
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return v;
}

__device__ inline void prefetch_to_l1(const void* from) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

// Adds one, or wraps to zero from `last`, and returns the old value. It releases the writes that
// this thread has made or synchronised with, and acquires those of all who counted before it.
__device__ inline u32 count_arrival(u32* counter, u32 last) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(__cvta_generic_to_global(counter)), "r"(last)
               : "memory");
  return earlier;
}

// Orders the ordinary shared-memory accesses that this thread has made or synchronised with before
// its later bulk copies and wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_init(Smem barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void barrier_arrive(Smem barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The phase cannot end before its arrivals, even if all these bytes have landed.
__device__ inline void barrier_expect(Smem barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

__device__ inline void barrier_arrive_expecting(Smem barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the barrier's latest phase of this parity has ended.
__device__ inline void barrier_wait(Smem barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred ended;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
      "@!ended bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The same, but it gives up after a time that the hardware chooses. True if the phase has ended.
__device__ inline bool barrier_try_wait(Smem barrier, u32 parity) {
  u32 has_ended;
  asm volatile(
      "{\n.reg .pred ended;\n"
      "mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
      "selp.u32 %0, 1, 0, ended;\n}"
      : "=r"(has_ended)
      : "r"(barrier), "r"(parity)
      : "memory");
  return has_ended;
}

// Wraps every 4.3 seconds.
__device__ inline u32 nanoseconds() {
  u32 now;
  asm volatile("mov.u32 %0, %%globaltimer_lo;" : "=r"(now));
  return now;
}

__device__ inline void copy_bulk(Smem to, const void* from, u32 bytes, Smem barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void copy_box(Smem to, const TensorMap& map, u32 column, u32 row, Smem barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

__device__ inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Called by a whole warp, and true in one lane. ptxas then knows that a bulk copy has one issuer,
// and does not loop over the lanes.
__device__ inline bool elect_one() {
  u32 is_elected;
  asm volatile(
      "{\n.reg .pred elected;\n"
      "elect.sync _|elected, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, elected;\n}"
      : "=r"(is_elected));
  return is_elected;
}

__device__ inline void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ inline void let_next_kernel_start() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Called by a whole warpgroup, to give registers back to the block or to take them.
template <u32 kCount>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <u32 kCount>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once all but the latest `kInFlight` committed groups have ended.
template <u32 kInFlight>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// Emit nothing, but stop the compiler from moving a register's accesses across a wgmma fence or
// wait.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Describes rows of 64 BF16 values under the 128-byte swizzle: 1024 bytes from one group of eight
// rows to the next. The leading offset is unused in this mode, and is 1 by convention.
__device__ inline u64 swizzled_descriptor(Smem start) {
  constexpr u32 kSwizzle128 = 1u << 30, kStride = 1024 >> 4, kLeading = 1u << 16;
  return u64{kSwizzle128 | kStride} << 32 | (kLeading | (start & 0x3FFFF) >> 4);
}

// The start is a descriptor's lowest field, and shared memory is too small to carry out of it.
__device__ inline u64 advance_descriptor(u64 descriptor, u32 bytes) {
  return descriptor >> 32 << 32 | (u32(descriptor) + bytes / 16);
}

#ifdef WGMMA_SHAPE
// sums[64, N] += a[64, 16] * transpose(b[N, 16]). An asm statement has to spell out each of its
// operands, so the variant's header supplies the lists.
__device__ inline void wgmma(float (&sums)[TOKENS / 2], const u32 (&a)[4], u64 b) {
  asm volatile(
      "{\n.reg .pred accumulate;\nsetp.eq.u32 accumulate, 0, 0;\n"
      "wgmma.mma_async.sync.aligned." WGMMA_SHAPE ".f32.bf16.bf16 " WGMMA_OPERANDS
      ", accumulate, 1, 1, 0;\n}"
      : WGMMA_SUMS
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
      : "memory");
}
#endif

}  // namespace ptx
