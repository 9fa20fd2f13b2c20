// Lists a layer's kernels, by planning every form of its calls on tensors that lie nowhere.
#include "ops/pool/layer_prefill/operation.h"
#include "ops/pool/layer_step/operation.h"
#include "ops/pool/pool_accept/operation.h"
#include "ops/pool/pool_clear/operation.h"
#include "ops/pool/pool_settle/operation.h"
#include "ops/pool/views.h"

namespace plait {
namespace {

// Any count will do but 1, whose stride would say nothing.
constexpr i64 listed_rows = 2;

class KernelLister {
 public:
  KernelLister(const Layer& layer, const std::optional<Pool>& pool,
               const std::optional<Target>& target)
      : layer_(layer),
        data_(data_of("layer", layer)),
        target_(target),
        arena_(pool::Arena::nowhere(data_.device, 2)) {
    LayerPrefillArgs prefill{.layer = layer,
                             .pool = pool,
                             .inputs = inputs(listed_rows),
                             .query_start_loc = indices({listed_rows + 1}),
                             .out = rows(listed_rows, data_.rows())};
    if (pool) prefill.state_batch_indices = indices({listed_rows});
    add<pool::prefill::Op>(prefill);
    if (pool) add_with(*pool);
  }

  operation::KernelList list;

 private:
  Tensor rows(i64 count, i64 width) { return arena_.take(data_.config.input, {count, width}); }
  Tensor indices(std::initializer_list<i64> shape) { return arena_.take(DType::int32, shape); }

  LayerInputs inputs(i64 count) {
    const pool::step::Config& c = data_.config;
    const i64 heads = data_.heads();
    LayerInputs made{.projection = rows(count, data_.channels() + (c.delta_rule ? 0 : heads))};
    if (c.norm.gated) made.z = rows(count, data_.rows());
    if (c.delta_rule) {
      made.b = rows(count, heads);
      made.a = rows(count, heads * (c.per_channel ? c.dstate : 1));
    }
    return made;
  }

  template <class Op>
  void add(const typename Op::Args& args) {
    const operation::KernelList found = operation::kernels<Op>(args, target_);
    list.target = found.target;
    for (const Kernel& kernel : found.kernels) {
      if (std::find(list.kernels.begin(), list.kernels.end(), kernel) == list.kernels.end())
        list.kernels.push_back(kernel);
    }
  }

  void add_with(const Pool& pool) {
    const pool::Layout& layout = pool.data->layout;
    const Tensor slots = indices({listed_rows});
    LayerStepArgs step{.layer = layer_,
                       .pool = pool,
                       .inputs = inputs(listed_rows),
                       .state_batch_indices = slots,
                       .out = rows(listed_rows, data_.rows())};
    add<pool::step::Op>(step);
    add<pool::clear::Op>({pool, slots});
    add<pool::settle::Op>({pool, slots});
    if (layout.length > 0) {
      add<pool::accept::Op>({pool, slots, slots});
      step.retrieve_parent_token = indices({listed_rows, layout.max_tokens});
      if (layout.max_tokens > 1) add<pool::step::Op>(step);
      return;
    }
    // Without a log, each of these is a kernel of its own.
    for (int form = 1; form < 8; ++form) {
      const bool indexed = (form & 1) == 0;
      const i64 batch = indexed ? listed_rows : lesser(listed_rows, pool.data->slots);
      step.inputs = inputs(batch);
      step.out = rows(batch, data_.rows());
      step.state_batch_indices = indexed ? std::optional(slots) : std::nullopt;
      step.cu_seqlens = (form & 2) != 0 ? std::optional(indices({batch + 1})) : std::nullopt;
      step.enable_pdl = step.early_state_load = (form & 4) != 0;
      add<pool::step::Op>(step);
    }
  }

  const Layer& layer_;
  const LayerData& data_;
  std::optional<Target> target_;
  pool::Arena arena_;
};

}  // namespace

std::vector<std::string> kernels(const Layer& layer, const std::optional<Pool>& pool,
                                 const std::optional<Target>& target) {
  return KernelLister(layer, pool, target).list.names();
}

std::vector<std::string> precompile(const Layer& layer, const std::optional<Pool>& pool,
                                    const std::optional<Target>& target) {
  return KernelLister(layer, pool, target).list.store();
}

}  // namespace plait
