// The whole public API.
#pragma once

#include "plait/attention.h"
#include "plait/conv.h"
#include "plait/delta_rule.h"
#include "plait/dtype.h"
#include "plait/error.h"
#include "plait/layers.h"
#include "plait/mamba.h"
#include "plait/norm.h"
#include "plait/plan.h"
#include "plait/sequences.h"
#include "plait/sparse.h"
#include "plait/states.h"
#include "plait/tensor.h"
