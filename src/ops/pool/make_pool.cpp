// Checks a pool's options and memory, or allocates that.
#include <algorithm>
#include <numeric>

#include "core/overlap.h"
#include "ops/common/step/params.h"
#include "ops/conv/params.h"
#include "ops/pool/objects.h"
#include "ops/pool/views.h"
#include "runtime/allocation.h"

namespace plait {
namespace {

using Lists = std::array<std::span<const Tensor>, PoolData::lists.size()>;
enum List { state_list, window_list, log_list, scale_list };

// One layer's tensor of a list. It has no dtype if the format lacks it.
struct Expected {
  DType dtype;
  std::vector<Axis> axes;
};

void check_format(const PoolArgs& a, pool::Layout& s) {
  static constexpr std::array names{"float32", "bfloat16", "float16",
                                    "int16",   "int8",     "byte_planes"};
  static constexpr std::array dtypes{DType::float32, DType::bfloat16, DType::float16,
                                     DType::int16,   DType::int8,     DType::int8};
  s.state = a.states.empty() ? DType::float32 : a.states[0].dtype;
  if (a.state_format) {
    s.state = dtypes[choose("state_format", *a.state_format, names)];
    s.planes = *a.state_format == names.back();
  } else if (std::find(dtypes.begin(), dtypes.end(), s.state) == dtypes.end()) {
    fail<TypeError>("states has dtype ", to_string(s.state),
                    "; expected float32, bfloat16, float16, int16 or int8");
  }
  s.window = a.conv_states.empty() ? s.input : a.conv_states[0].dtype;
  if (std::find(float_dtypes.begin(), float_dtypes.end(), s.window) == float_dtypes.end())
    fail<TypeError>("conv_states has dtype ", to_string(s.window),
                    "; expected float32, bfloat16 or float16");

  require_value("max_tokens", a.max_tokens, 1, pool::most_tokens);
  if (a.log_length != 0 || s.planes)
    require_value(s.planes ? "with byte planes, log_length" : "log_length", a.log_length,
                  a.max_tokens, pool::most_entries);
  s.max_tokens = static_cast<int>(a.max_tokens);
  s.length = static_cast<int>(a.log_length);
  if (a.conv_history) {
    require_value(s.length > 0 ? "with a log, conv_history" : "conv_history", *a.conv_history,
                  s.history, s.length > 0 ? s.history : conv::max_history);
    s.history = static_cast<int>(*a.conv_history);
  }
  // A block must hold a whole head, since the head's rows share its column scales.
  if (const int bytes = s.head_tiles() * pool::tile_rows * s.columns(); s.planes && bytes > 1 << 16)
    fail<ValueError>("state_format is 'byte_planes', for heads of ", s.head_dim, " x ", s.dstate,
                     "; expected at most 512 x 128 or 256 x 256");
  if (const i64 size = i64{s.heads_per_group} * (s.head_dim + 15 + 2 * s.columns());
      s.length > 0 && size > 1 << 22) {
    fail<ValueError>("layers has ", s.heads_per_group,
                     " heads to a group; with a log, expected at most ",
                     (1 << 22) / (size / s.heads_per_group));
  }
}

void check_rounding(const PoolArgs& a, PoolData& pool) {
  if (!a.rand_seed) return;
  if (pool.layout.state == DType::float32 || pool.layout.planes) {
    fail<TypeError>("rand_seed was given for ", pool.layout.planes ? "byte_planes" : "float32",
                    "; expected bfloat16, float16, int16 or int8 states");
  }
  require_value("philox_rounds", a.philox_rounds, 1, 16);
  pool.rand_seed = a.rand_seed;
  pool.philox_rounds = static_cast<int>(a.philox_rounds);
}

std::array<Expected, 4> parts_of(const PoolData& pool, const LayerData& layer, i64 columns) {
  const pool::Layout& s = pool.layout;
  const Axis slots{"slots", pool.slots};
  const Axis heads{"heads", layer.heads()};
  return {Expected{s.state,
                   {slots,
                    heads,
                    {s.planes ? "2 * head_dim" : "head_dim", s.head_dim * (s.planes ? 2L : 1L)},
                    {"dstate", s.dstate}}},
          Expected{s.window, {slots, {"channels", layer.channels()}, {"columns", columns}}},
          Expected{s.length > 0 ? DType::uint8 : DType::none,
                   {slots, {"bytes", s.length > 0 ? i64{pool.groups} * s.group_bytes() : 0}}},
          Expected{s.scaled() ? s.scale_dtype() : DType::none,
                   {slots,
                    heads,
                    {s.planes ? "head_dim + dstate" : "head_dim",
                     s.head_dim + (s.planes ? s.dstate : 0)}}}};
}

// Returns the bytes that it took.
i64 carve(const std::array<Expected, 4>& parts, pool::Arena arena, PoolData& pool) {
  for (PoolData::Member& member : pool.members) {
    for (std::size_t list = 0; list < parts.size(); ++list) {
      if (parts[list].dtype == DType::none) continue;
      std::vector<i64> shape;
      for (const Axis& axis : parts[list].axes) shape.push_back(axis.size);
      Tensor& tensor = member.tensors[list].emplace(arena.take(parts[list].dtype, shape));
      if (list == window_list) tensor.strides = {tensor.strides[0], 1, shape[1]};
    }
  }
  return arena.used();
}

void adopt(const Lists& given, const std::array<Expected, 4>& parts, PoolData& pool) {
  for (std::size_t list = 0; list < given.size(); ++list) {
    const std::size_t wanted = parts[list].dtype == DType::none ? 0 : pool.members.size();
    if (given[list].size() != wanted) {
      fail<ValueError>(PoolData::lists[list], " has ", given[list].size(), " tensors; expected ",
                       wanted, wanted == 0 ? " in this format" : ", one for each layer");
    }
    for (std::size_t i = 0; i < wanted; ++i) pool.members[i].tensors[list] = given[list][i];
  }
}

View<4> check_part(const char* name, const std::optional<Tensor>& tensor, const Expected& part,
                   Checker& checker) {
  if (!tensor) return {};
  Axis axes[] = {no_axis, no_axis, no_axis, no_axis};
  std::copy(part.axes.begin(), part.axes.end(), axes);
  return checker.output(name, *tensor, {part.dtype}, axes);
}

void check_memory(const std::array<Expected, 4>& parts, PoolData& pool) {
  const pool::Layout& s = pool.layout;
  std::array<View<4>, 4> first{};
  pool.alignment = 16;
  for (PoolData::Member& member : pool.members) {
    member.checker = member.layer.data->checker;
    if (pool.rand_seed)
      member.checker.input("rand_seed", *pool.rand_seed, {DType::int64},
                           {{"seeds", 1, pool.rand_seed->rank > 0}});
    std::array<View<4>, 4> views{};
    for (std::size_t list = 0; list < views.size(); ++list) {
      const char* name = PoolData::lists[list];
      views[list] = check_part(name, member.tensors[list], parts[list], member.checker);
      if (&member == pool.members.data()) first[list] = views[list];
      if (!std::equal(views[list].stride, views[list].stride + 4, first[list].stride)) {
        fail<ValueError>(name, '[', &member - pool.members.data(), "] has other strides than ",
                         name, "[0]; expected the same for every layer");
      }
      if (member.tensors[list] && list >= log_list)
        require_contiguous_rows(name, *member.tensors[list]);
    }
    const Tensor& state = *member.tensors[state_list];
    require_contiguous_lines("states", state,
                             s.delta_rule && s.length == 0 && !s.scaled() && is_transposed(state));
    const int row = s.dstate * size_of(s.state);
    pool.alignment = std::min({pool.alignment, row & -row, row_alignment(views[state_list])});
    if (const int found =
            row_alignment(View<2>{views[log_list].data, {views[log_list].stride[0], 1}});
        found < 16)
      fail<ValueError>("logs has slots aligned to ", found, " bytes; expected 16");
    member.memory = {views[state_list].data, views[window_list].data, views[log_list].data,
                     views[scale_list].data};
  }
  std::copy_n(first[state_list].stride, 4, pool.strides.state);
  std::copy_n(first[window_list].stride, 3, pool.strides.window);
  std::copy_n(first[scale_list].stride, 2, pool.strides.scales);
  pool.strides.log = first[log_list].stride[0];
}

void require_separate_layers(const PoolData& pool) {
  for (std::size_t i = 0; i < pool.members.size(); ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      if (pool.members[i].layer.data == pool.members[j].layer.data)
        fail<ValueError>("layers[", i, "] is layers[", j, "] again; expected each layer once");
      require_apart(pool.members[i], i, pool.members[j], j);
    }
  }
}

}  // namespace

void require_apart(const PoolData::Member& one, std::size_t index, const PoolData::Member& other,
                   std::size_t other_index) {
  for (std::size_t i = 0; i < one.tensors.size(); ++i) {
    for (std::size_t j = 0; j < other.tensors.size(); ++j) {
      const auto &a = one.tensors[i], &b = other.tensors[j];
      if (a && b && !is_empty(*a) && !is_empty(*b) && share_a_byte(*a, *b)) {
        fail<ValueError>(PoolData::lists[i], '[', index, "] overlaps ", PoolData::lists[j], '[',
                         other_index, "]; each needs memory of its own");
      }
    }
  }
}

Pool make_pool(const PoolArgs& args) {
  require_size("layers", "length", std::ssize(args.layers), 1, 1024);
  const LayerData& first = data_of("layers[0]", args.layers[0]);
  auto pool = std::make_shared<PoolData>();
  pool->members.resize(args.layers.size());
  for (std::size_t i = 0; i < args.layers.size(); ++i) {
    const std::string name = concat("layers[", i, ']');
    const LayerData& layer = data_of(name.c_str(), args.layers[i]);
    require_like(name, layer, "layers[0]", first);
    if (layer.config.input != first.config.input) {
      fail<TypeError>(name, " has dtype ", to_string(layer.config.input), "; expected ",
                      to_string(first.config.input), ", as layers[0] has");
    }
    pool->members[i].layer = args.layers[i];
    pool->layers.push_back(&layer);
  }
  pool->layout = first.config;
  pool->groups = first.groups;
  pool->device = first.device;
  pool->pad_slot_id = args.pad_slot_id;
  check_format(args, pool->layout);
  check_rounding(args, *pool);

  const Lists given{args.states, args.conv_states, args.logs, args.state_scales};
  i64 columns = pool->layout.history;
  if (args.slots) {
    for (std::size_t list = 0; list < given.size(); ++list)
      require_only_one("slots", true, PoolData::lists[list], !given[list].empty());
    require_value("slots", *args.slots, 0, 1 << 24);
    pool->slots = *args.slots;
  } else {
    if (args.states.empty()) fail<ValueError>("slots is absent, and so is states; expected one");
    require_rank("states", args.states[0], 4, 4, "[slots, heads, head_dim, dstate]");
    pool->slots = args.states[0].shape[0];
    require_size("states", "slots", pool->slots, 0, max_batch);
    if (!args.conv_states.empty() && args.conv_states[0].rank == 3)
      columns = greater(columns, args.conv_states[0].shape[2]);
  }
  const std::array<Expected, 4> parts = parts_of(*pool, first, columns);
  if (args.slots) {
    const i64 bytes = carve(parts, pool::Arena::nowhere(pool->device), *pool);
    if (bytes > 0) pool->owned = allocate_zeros(pool->device, bytes);
    carve(parts, {pool->owned.get(), pool->device}, *pool);
  } else {
    adopt(given, parts, *pool);
  }
  check_memory(parts, *pool);
  require_separate_layers(*pool);
  return {pool};
}

const PoolData& data_of(const char* name, const Pool& pool) {
  if (!pool.data) fail<ValueError>(name, " is empty; expected a pool that has been made");
  return *pool.data;
}

void require_slot_each(const char* name, const PoolData& pool, i64 sequences) {
  if (pool.slots < sequences) {
    fail<ValueError>(name, " has ", pool.slots,
                     " slots; without indices, expected one for each of the ", sequences,
                     " sequences");
  }
}

const PoolData::Member& PoolData::member(const Layer& layer) const {
  const auto found = std::find(layers.begin(), layers.end(), layer.data.get());
  if (found == layers.end())
    fail<ValueError>("pool does not hold this layer; expected one that was made with it");
  return members[found - layers.begin()];
}

std::int64_t slot_bytes(const Pool& pool) {
  const PoolData& data = data_of("pool", pool);
  i64 bytes = 0;
  for (const std::optional<Tensor>& tensor : data.members[0].tensors) {
    if (!tensor) continue;
    bytes += std::accumulate(&tensor->shape[1], &tensor->shape[tensor->rank],
                             i64{size_of(tensor->dtype)}, std::multiplies{});
  }
  return bytes * std::ssize(data.members);
}

std::optional<Tensor> pool_tensor(const Pool& pool, std::string_view list, std::int64_t layer) {
  const PoolData& data = data_of("pool", pool);
  require_value("layer", layer, 0, std::ssize(data.members) - 1);
  return data.members[layer].tensors[choose("list", list, PoolData::lists)];
}

}  // namespace plait
