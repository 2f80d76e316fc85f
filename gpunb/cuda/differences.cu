// How two arrays differ, in one pass and with no temporary. `differences.py` has the NumPy twin.

typedef long long i64;
typedef unsigned long long u64;

// In the order of `_TYPES`.
enum Type { BOOL, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, C64, C128 };

struct Totals {
  u64 count;
  u64 first;
  double largest;
  double largest_relative;
  double sum;
  u64 found;
};

__device__ i64 whole(const void* array, int type, i64 i) {
  switch (type) {
    case BOOL: return ((const unsigned char*)array)[i] != 0;
    case U8: return ((const unsigned char*)array)[i];
    case I8: return ((const signed char*)array)[i];
    case U16: return ((const unsigned short*)array)[i];
    case I16: return ((const short*)array)[i];
    case U32: return ((const unsigned*)array)[i];
    case I32: return ((const int*)array)[i];
    default: return ((const i64*)array)[i];
  }
}

// The real and the imaginary part.
__device__ double2 value(const void* array, int type, i64 i) {
  float single;
  switch (type) {
    case F16:
      asm("cvt.f32.f16 %0, %1;" : "=f"(single) : "h"(((const unsigned short*)array)[i]));
      return {single, 0};
    case BF16: return {__uint_as_float((unsigned)((const unsigned short*)array)[i] << 16), 0};
    case F32: return {((const float*)array)[i], 0};
    case F64: return {((const double*)array)[i], 0};
    case C64: return {((const float*)array)[2 * i], ((const float*)array)[2 * i + 1]};
    case C128: return {((const double*)array)[2 * i], ((const double*)array)[2 * i + 1]};
    case U64: return {(double)((const u64*)array)[i], 0};
    default: return {(double)whole(array, type, i), 0};
  }
}

__device__ double size_of(double2 z) { return z.y == 0 ? fabs(z.x) : hypot(z.x, z.y); }

// `found` becomes the first place at which the error is `sought`.
extern "C" __global__ void differ(const void* got, int got_type, const void* wanted,
                                  int wanted_type, i64 size, double rtol, double atol,
                                  double slack, double typical, double sought, Totals* totals) {
  const bool is_exact = got_type <= I64 && wanted_type <= I64;
  const double infinity = __longlong_as_double(0x7ff0000000000000);
  Totals mine = {0, ~0ull, 0, 0, 0, ~0ull};
  const i64 stride = (i64)gridDim.x * blockDim.x;
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < size; i += stride) {
    if (is_exact && whole(got, got_type, i) == whole(wanted, wanted_type, i)) continue;
    const double2 a = value(got, got_type, i), b = value(wanted, wanted_type, i);
    if (!is_exact && a.x == b.x && a.y == b.y) continue;
    const double magnitude = size_of(b), gap = size_of({a.x - b.x, a.y - b.y});
    const double error = gap < infinity ? gap : infinity;  // NaN too
    if (is_exact || error == infinity || error > atol + rtol * magnitude) {
      ++mine.count;
      mine.first = min(mine.first, (u64)i);
    }
    if (error == sought) mine.found = min(mine.found, (u64)i);
    mine.largest = fmax(mine.largest, error);
    const double relative = error < infinity ? error / magnitude : infinity;
    mine.largest_relative = fmax(mine.largest_relative, relative);
    if (error > slack && error < infinity) mine.sum += (error - slack) / (magnitude + typical);
  }
  if (mine.count) {
    atomicAdd(&totals->count, mine.count);
    atomicMin(&totals->first, mine.first);
  }
  if (mine.found != ~0ull) atomicMin(&totals->found, mine.found);
  if (mine.sum > 0) atomicAdd(&totals->sum, mine.sum);
  if (mine.largest > 0) {  // Doubles that are not negative order as their bits do.
    atomicMax((u64*)&totals->largest, (u64)__double_as_longlong(mine.largest));
    atomicMax((u64*)&totals->largest_relative, (u64)__double_as_longlong(mine.largest_relative));
  }
}

extern "C" __global__ void sample(const void* array, int type, i64 step, int count, double* sizes) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) sizes[i] = size_of(value(array, type, i * step));
}
