#include "bench/floor_params.h"
#include "cpu/simd.h"

namespace plait::bench::PLAIT_ISA {

void flip_bytes(const char* from, char* to, i64 bytes) {
  for (i64 i = 0; i < bytes; i += sizeof(cpu::Words)) {
    __builtin_prefetch(from + i + 2048);
    cpu::store(to + i, cpu::load<cpu::Words>(from + i) ^ 1U);
  }
}

void read_bytes(const char* from, i64 bytes) {
  cpu::Words digest{};
  for (i64 i = 0; i < bytes; i += sizeof(cpu::Words)) {
    __builtin_prefetch(from + i + 2048);
    digest ^= cpu::load<cpu::Words>(from + i);
  }
  asm volatile("" ::"m"(digest));  // So that the loads are kept.
}

}  // namespace plait::bench::PLAIT_ISA
