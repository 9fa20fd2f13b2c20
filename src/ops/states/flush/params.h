// A flush is a step of no tokens, and shares its Config and Params.
#pragma once

#include "ops/common/step/params.h"

namespace plait::flush_log {

using step::Config;
using step::Params;

}  // namespace plait::flush_log
