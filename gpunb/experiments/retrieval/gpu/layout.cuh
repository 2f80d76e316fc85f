// What the host and the kernels agree on. `layout.py` reads or repeats it.

#pragma once

#include "../../../cuda/stamps.cuh"

typedef long long i64;

#ifndef QUADS
#define QUADS 192  // float4s in a stored vector; the host defines it for each dimension
#endif

constexpr int WIDTH = 4 * QUADS;
constexpr int CODE_WIDTH = (WIDTH + 63) / 64 * 64;  // bytes in a vector's int8 copy
constexpr int PIECES = CODE_WIDTH / 16;             // int4s in it
constexpr int SLICES = (WIDTH + 127) / 128;         // of 128 values, in its five-bit copy
constexpr int THREADS = 1024;
constexpr int MOST_MERGED_PAGES = 16;
constexpr int ROW_BITS = 30;
constexpr i64 NO_PARENT = -1;
constexpr int LISTED = 0x7fffffff;  // in an episode's place

// A tag is (id << ROW_BITS) | row: tags compare as ids do, and also say where the memory lies.
__device__ __forceinline__ int row_of(u64 tag) { return tag & ((1 << ROW_BITS) - 1); }
__device__ __forceinline__ i64 id_of(u64 tag) { return tag >> ROW_BITS; }

struct __align__(16) Item {
  u64 key;  // see score.cuh; 0 is no item
  u64 tag;
};

struct __align__(16) Row {
  double timestamp;
  double importance;
  u64 tag;
  int episode;
  int modality;
};

// vector = scale * codes + something no longer than `error`
struct __align__(8) Rounding {
  float scale;
  float error;
};

// vector = along * centre + scale * codes + something no longer than the error
struct __align__(8) Remainder {
  float along;
  unsigned scale_and_error;  // the upper halves of two floats
};

// The five-bit copies of 32 rows, interleaved so that each lane of a warp can read its own.
struct Tile {
  int4 upper_bits[SLICES][4][32];
  int4 lowest_bits[SLICES][32];
  Remainder remainders[32];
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
  u64 started;
  int survivors;
};

enum Column { IDS, SCORES, KEYS, HOPS, PARENTS, COLUMNS };
enum Header { STAMP, MATCHES, RELATED, NANOSECONDS, SURVIVORS };

struct Memory {
  float4* vectors;
  int4* codes;  // null in an index without an int8 copy
  Rounding* roundings;
  Tile* tiles;  // null in an index without a five-bit copy
  float* centre;
  Row* rows;
  Span* spans;
  int* neighbours;
  int* members;  // the rows of each episode
  float* cosines;
  u64* keys;
  Item* queue;  // the matches, then each hop's finds
  Visit* visits;

  const float4* query;  // used when the query is too long to be an argument
  Item* shortlists;     // rank-major: [rank * blocks + block]
  unsigned* nominees;   // see sift.cuh
  Counters* counters;
  volatile i64* header;  // in host memory
  i64* table;            // in host memory: [column * table_rows + position]
  i64 table_rows;
};

struct Request {
  double now;
  double decay;
  double log_common_weight;
  double log_hop_factor;
  double log_own_factor;
  double since;
  double until;
  const int* listed;  // the rows to search, in rising order, if `episode` is LISTED
  i64 first_member;   // of the episode, if there is one
  float inverse_norm;
  int count;  // of the rows, or of the episode's members, or of those listed
  int modality_mask;
  int episode;
  int weighs_importance;
  int hops;
  int k;
  int offset;  // this launch finds matches offset .. offset + k
  int keep_keys;
  int exceeds_l2;
  int stamp;  // nonzero on a search's last launch
};
