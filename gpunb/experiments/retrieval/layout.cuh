// What the host and the kernels agree on. `layout.py` describes the same structures.

typedef unsigned long long u64;
typedef long long i64;

#ifndef QUADS
#define QUADS 192  // float4s in a stored vector; the host defines it for each dimension
#endif

constexpr int THREADS = 1024;
constexpr int ROW_BITS = 30;
constexpr i64 NO_PARENT = -1;

// A tag is (id << ROW_BITS) | row: tags compare as ids do, and also say where the memory lies.
__device__ __forceinline__ int row_of(u64 tag) { return tag & ((1 << ROW_BITS) - 1); }
__device__ __forceinline__ i64 id_of(u64 tag) { return tag >> ROW_BITS; }

struct __align__(16) Item {
  u64 key;  // see score.cuh; 0 is no item
  u64 tag;
};

struct __align__(16) Row {
  double timestamp, importance;
  u64 tag;
  int episode, modality;
};

struct __align__(16) Span {
  i64 start, degree;
};

// A row's state during a walk. The first two fields are zero between hops.
struct __align__(16) Visit {
  u64 best_key, best_inverted_tag;
  i64 parent, hop;
};

struct Range {
  int begin, end;
};

struct Counters {
  unsigned finished_blocks;
  int matches;
};

enum Column { IDS, SCORES, KEYS, HOPS, PARENTS };
enum Header { STAMP, MATCHES, RELATED };

struct Memory {
  const float4* vectors;
  const Row* rows;
  const Span* spans;
  const int* neighbours;
  const float4* query;  // used when the query is too long to be an argument
  float* cosines;
  u64* keys;
  Item* shortlists;  // rank-major: [rank * blocks + block]
  Item* queue;       // the matches, then each hop's finds
  Visit* visits;
  Counters* counters;
  volatile i64* header;  // in host memory
  i64* table;            // in host memory: [column * table_rows + position]
  i64 table_rows, count, exceeds_l2;
};

struct Request {
  double now, decay, log_common_weight, log_hop_factor, log_own_factor;
  float inverse_norm;
  int modality_mask, episode, hops;
  int k, offset;  // this launch finds matches offset .. offset + k
  int keep_keys;
  int stamp;  // nonzero on a search's last launch
};
