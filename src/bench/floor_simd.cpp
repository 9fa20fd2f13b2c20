#include "bench/floor_params.h"
#include "cpu/simd.h"

namespace plait::bench::PLAIT_ISA {

void flip_bytes(const char* from, char* to, i64 bytes) {
  for (i64 i = 0; i < bytes; i += sizeof(cpu::Words)) {
    __builtin_prefetch(from + i + 2048);
    cpu::store(to + i, cpu::load<cpu::Words>(from + i) ^ 1U);
  }
}

}  // namespace plait::bench::PLAIT_ISA
