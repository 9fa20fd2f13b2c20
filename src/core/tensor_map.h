// A CUtensorMap: TMA's description of a tensor. The host encodes it, and passes it by value.
#pragma once

namespace plait {

struct alignas(128) TensorMap {
  char opaque[128];
};

}  // namespace plait
