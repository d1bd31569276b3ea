// Enough of CUDA C for a C++ compiler to build the kernels. threads.cpp runs them.
#pragma once
#define __CUDACC__
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct Index { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct Lanes { unsigned words[32][6]; };

extern Index threadIdx, blockIdx, blockDim, gridDim;
int __syncthreads_count(int flag);
const Lanes &exchange(const unsigned *words, int count);  // what every lane of the warp passed
long long nanoseconds();
void multiply_tiles(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]);
unsigned short to_half(float value);
void run_grid(void (*thread)(void **), void **arguments, Index grid, unsigned threads);

#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define sqrtf __builtin_sqrtf
#define expf __builtin_expf
#define __expf __builtin_expf
#define rsqrtf(value) (1.0f / __builtin_sqrtf(value))
#define __fdividef(a, b) ((a) / (b))
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define sincosf __builtin_sincosf
#define __float_as_uint(value) __builtin_bit_cast(unsigned, (float)(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, (unsigned)(bits))

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
template <class T> T __ldg(const T *at) {
    if ((unsigned long)at % sizeof(T)) __builtin_trap();  // as a GPU would
    return *at;
}
template <class T> T __ldcv(const T *at) { return __ldg(at); }
inline int __syncthreads_or(int flag) { return __syncthreads_count(flag); }
inline void __syncthreads() { __syncthreads_count(0); }
inline void await_inputs() {}
inline void finish_loading() {}
inline void prefetch(const void *, int) {}
inline void prefetch_line(const void *) {}
inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline unsigned load_acquire(const unsigned *flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
inline unsigned long long atomicCAS(unsigned long long *at, unsigned long long expected, unsigned long long value) {
    return __sync_val_compare_and_swap(at, expected, value);
}
template <class T> T atomicAdd(T *at, T value) { return __sync_fetch_and_add(at, value); }
inline int atomicExch(int *at, int value) { return __sync_lock_test_and_set(at, value); }

template <class T> T __shfl_sync(unsigned, T value, int lane) {
    unsigned words[sizeof(T) / 4];
    __builtin_memcpy(words, &value, sizeof(T));
    __builtin_memcpy(&value, exchange(words, sizeof(T) / 4).words[lane], sizeof(T));
    return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int step) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int step) {
    int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < step ? lane : lane - step);
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long)high << 32 | low) >> shift % 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (((unsigned long)high << 32 | low) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}
inline unsigned pick_or_zero(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = __byte_perm(low, high, picks);
    for (int i = 0; i < 4; i++) picked &= picks >> 4 * i & 8 ? ~(255u << 8 * i) : ~0u;
    return picked;
}
inline int __dp4a(int a, int b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (signed char)(a >> i) * (signed char)(b >> i);
    return sum;
}

inline int dot4_unsigned(unsigned a, unsigned b, int sum) {
    for (int i = 0; i < 32; i += 8) sum += (unsigned char)(a >> i) * (signed char)(b >> i);
    return sum;
}

// Calls a kernel with the driver's array of pointers to its arguments.
template <class... Parameters>
void call_with(void (*kernel)(Parameters...), void **arguments) {
    [&]<int... I>() { kernel(*(Parameters *)arguments[I]...); }
    .template operator()<__integer_pack(sizeof...(Parameters))...>();
}

#define EXPORT_KERNEL(symbol, ...)                                                                     \
    extern "C" void symbol(void **arguments, unsigned x, unsigned y, unsigned z, unsigned threads) {   \
        run_grid([](void **given) { call_with(__VA_ARGS__, given); }, arguments, {x, y, z}, threads);  \
    }
