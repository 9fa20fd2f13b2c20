// How much of a GPU a stream has. A MIG instance or a green context has only a part.
#pragma once

#include "plait/plan.h"

namespace plait {

/// `Target::of(device)`, with the multiprocessors and the cluster size of the stream's context.
Target target_of_stream(Device device, Stream stream);

}  // namespace plait
