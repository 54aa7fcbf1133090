// How kernels find a pass's sequences and their blocks. `BlockPool.make_pass` makes the table.
#pragma once

#include <cstdint>

struct Sequence {
  int64_t first_token, num_tokens;  // its rows of the pass's arrays
  int64_t context_len;
  int64_t first_block;  // where the addresses of its blocks begin, in words from the table's start
  int64_t is_tentative;  // the pass leaves its recurrent state as it was
};

struct Table {
  const Sequence* sequences;

  char* block(const Sequence& sequence, int64_t number) const {
    return ((char* const*)sequences)[sequence.first_block + number];
  }
};
