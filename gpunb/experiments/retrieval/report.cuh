// Results go straight into host memory, where the host is watching for them.

__device__ __forceinline__ void report(const Memory& memory, const Request& request, i64 position,
                                       const Item& item, i64 hop, i64 parent) {
  i64* cell = memory.table + position;
  cell[IDS * memory.table_rows] = id_of(item.tag);
  cell[SCORES * memory.table_rows] = __double_as_longlong(score_of(item.key, request));
  cell[KEYS * memory.table_rows] = item.key;
  cell[HOPS * memory.table_rows] = hop;
  cell[PARENTS * memory.table_rows] = parent;
}

// The stamp becomes visible only after everything that this block has reported.
__device__ __forceinline__ void announce(const Memory& memory, const Request& request) {
  if (!request.stamp) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence_system();
    memory.header[STAMP] = request.stamp;
  }
}
