#pragma once

#include "cuda/device/wgmma_multiplier.cuh"

namespace sprat::cuda {

/// One of the two warpgroups that multiply. It knows only what the ring tells it: it leaves each
/// task's outputs there, or where K is split, adds them up across the cluster and stores them.
template <class Block>
class WgmmaConsumer {
  using Multiplier = WgmmaMultiplier<Block>;
  using Sums = typename Multiplier::Sums;
  static constexpr int kThreads = WgmmaSchedule::kConsumerThreads;
  static constexpr float kResultScale = Block::Reader::kResultScale;

 public:
  SPRAT_DEVICE WgmmaConsumer(Block block, Ring& ring)
      : block_(block),
        product_(block.product),
        schedule_(block.schedule),
        ring_(ring),
        group_(uniform(threadIdx.x / WgmmaSchedule::kGroupThreads)),
        multiplier_(block, ring, group_) {}

  /// That the cluster's other blocks send to this one.
  static SPRAT_DEVICE int incoming_bytes(const WgmmaSchedule& schedule) {
    const auto blocks = ceil_div<unsigned>(
        Multiplier::blocks_of(schedule.task_tokens) - Block::split(), schedule.splits);
    return (schedule.splits - 1) * blocks * kThreads * sizeof(float4);
  }

  SPRAT_DEVICE void run() {
    wait_for_previous_kernel();
    release_next_kernel();
    // The producer may end this sooner. ptxas would take a loop without a bound for one that polls,
    // and then use no uniform registers in it.
#pragma unroll 1
    for (unsigned i = 0; i < schedule_.order.count(); i += Block::task_stride()) {
      ring_.wait_until_filled(ring_.next_number());
      const int width = uniform(ring_.label(ring_.next_number()).tokens);
      if (width == 0) return;
      Sums sums;
      multiplier_.multiply(width, sums);
      if (schedule_.stores_directly) return add_and_store(sums, width);
      leave_outputs(sums, width);
    }
  }

 private:
  /// The terms of a task, in shared memory.
  struct Terms {
    const RowTerms* rows;
    const float* tokens;
  };

  SPRAT_DEVICE Terms terms_at(int offset) const {
    return {
        reinterpret_cast<const RowTerms*>(ring_.at(offset)),
        reinterpret_cast<const float*>(ring_.at(offset + block_.output_layout().scales_offset))};
  }

  SPRAT_DEVICE float4 scaled_by_tokens(float4 block, Terms terms, int token) const {
    if constexpr (Multiplier::kTokenGap == 1) {
      const float2 scales = *reinterpret_cast<const float2*>(terms.tokens + token);
      return scale_tokens(block, scales.x, scales.y);
    }
    return scale_tokens(block, terms.tokens[token], terms.tokens[token + Multiplier::kTokenGap]);
  }

  /// Of the task's `finished_tokens`.
  template <class Visitor>
  static SPRAT_DEVICE void for_each_block(int width, Visitor visit) {
    constexpr int kRunBlocks =
        Multiplier::blocks_of(finished_tokens(task_width(Block::tile(), 17)));
#pragma unroll
    for (int i = 0; i < Multiplier::kBlocks; ++i) {
      const bool starts_run =
          i % kRunBlocks == 0 || (!Block::kIsTransposed && i == Multiplier::blocks_of(16));
      if (i > 0 && starts_run && i >= Multiplier::blocks_of(width)) break;
      visit(i);
    }
  }

  SPRAT_DEVICE void leave_outputs(const Sums& sums, int width) {
    const Ring::Slot slot = ring_.take(block_.output_layout().bytes(width));
    ring_.wait_until_filled(slot.number);
    const Terms terms = terms_at(slot.offset);
    float4 blocks[Multiplier::kBlocks];
#pragma unroll
    for (int i = 0; i < Multiplier::kBlocks; ++i) blocks[i] = Multiplier::block(sums, i);
    // 8-bit inputs nearly always have scales, and otherwise get ones.
    constexpr bool kScalesInline = size_of(Block::kOperand) == 1 && !Block::kIsTransposed;
    if (!kScalesInline && product_.inputs.token_scales != nullptr) {
      for_each_block(width, [&](int i) {
        blocks[i] = scaled_by_tokens(blocks[i], terms, multiplier_.token_of(i));
      });
    }
    // Unless transposed, a lane has the same rows in every block of a tile.
    RowTerms own_terms[Block::kWarpTiles];
#pragma unroll
    for (int i = 0; i < Block::kWarpTiles; ++i) own_terms[i] = terms.rows[multiplier_.pair_of(i)];
    const auto leave = [&]<class Stored>(Stored /*type*/, auto convert) {
      constexpr OutputLayout kLayout(Block::tile(), sizeof(Stored) == 2);
      std::byte* outputs = ring_.at(slot.offset + kLayout.terms_bytes);
      // The compiler cannot move a load past these stores, so the terms are read some blocks ahead.
      constexpr int kAhead = Block::kIsTransposed ? 2 : 4;
      float4 ahead[kAhead] = {};
      const auto load_terms = [&](int i) {
        if (i >= Multiplier::kBlocks) return;
        if constexpr (Block::kIsTransposed) {
          ahead[i % kAhead] = reinterpret_cast<const float4*>(terms.rows)[multiplier_.pair_of(i)];
        } else if constexpr (kScalesInline) {
          const float2 scales =
              *reinterpret_cast<const float2*>(terms.tokens + multiplier_.token_of(i));
          ahead[i % kAhead] = {scales.x, scales.y};
        }
      };
#pragma unroll
      for (int i = 0; i < kAhead; ++i) load_terms(i);
      for_each_block(width, [&](int i) {
        const float4 loaded = ahead[i % kAhead];
        load_terms(i + kAhead);
        const float4 block =
            apply_terms(kScalesInline ? scale_tokens(blocks[i], loaded.x, loaded.y) : blocks[i],
                        Block::kIsTransposed ? RowTerms{{loaded.x, loaded.y}, {loaded.z, loaded.w}}
                                             : own_terms[i % Block::kWarpTiles],
                        kResultScale);
        std::byte* first = outputs + multiplier_.token_of(i) * kLayout.pitch +
                           multiplier_.pair_of(i) * sizeof(Stored);
        const uint2 converted = convert(block);
        *reinterpret_cast<Stored*>(first) = converted.x;
        *reinterpret_cast<Stored*>(first + Multiplier::kTokenGap * kLayout.pitch) = converted.y;
      });
    };
    const auto narrow = []<Operand kType>(Pair<kType> /*type*/) {
      return [](float4 block) {
        return uint2{Pair<kType>::from_floats(block.x, block.z),
                     Pair<kType>::from_floats(block.y, block.w)};
      };
    };
    if (product_.activates) {
      leave(uint16_t{}, [&](float4 block) {
        const uint32_t both =
            Pair<Operand::BF16>::from_floats(sigmoid_gate(product_.activation, block.x, block.z),
                                             sigmoid_gate(product_.activation, block.y, block.w));
        return uint2{both, both >> 16};
      });
    } else if (product_.outputs.dtype == DType::BF16) {
      leave(uint32_t{}, narrow(Pair<Operand::BF16>{}));
    } else {
      leave(uint32_t{}, narrow(Pair<Operand::F16>{}));
    }
    // Bulk copies will overwrite the slot. In the producer, this would wait for its global stores.
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    ring_.hand_back(slot.number);
  }

  /// Block i of each thread's sums goes to the cluster's block i % splits, which receives them as
  /// [i / splits][sender][thread] and adds them in that order.
  SPRAT_DEVICE void add_and_store(const Sums& sums, int width) {
    const int splits = schedule_.splits;
    const int split = block_.split();
    auto* partial = reinterpret_cast<float4*>(ring_.at(schedule_.sums_offset));
    if (splits > 1) {
      block_.meet_cluster();
    } else if (!block_.has_room_for_sums()) {
      sync_threads<2, kThreads>();
    }
    int owner = 0;
    for_each_block(width, [&](int i) {
      float4* place = partial + (i - owner + split) * kThreads + threadIdx.x;
      const bool exists = i < Multiplier::blocks_of(width);
      if (exists && owner == split) *place = Multiplier::block(sums, i);
      send_to_block_if(exists && owner != split, owner, place, Multiplier::block(sums, i),
                       ring_.sums_barrier());
      owner = owner + 1 == splits ? 0 : owner + 1;
    });
    wait_for_phase(ring_.terms_barrier(), 0);
    const Ring::Label task = ring_.label(Ring::kOnlyTask);
    const Terms terms = terms_at(schedule_.terms_offset);
    // Two teams have sums for the same outputs, and take turns at adding them.
    const int teams = block_.teams();
    const int team = teams == 1 ? 0 : group_;
    const int team_threads = teams == 1 ? kThreads : kThreads / 2;
    if (teams > 1) sync_threads<2, kThreads>();
    if (splits > 1) wait_for_phase(ring_.sums_barrier(), 0);
    partial += threadIdx.x - team * team_threads;
    constexpr int kBatch = Multiplier::kBlocks <= 8 ? 2 : 4;
    const int count = Multiplier::blocks_of(width);
    const int step = teams * splits;
#pragma unroll 1
    for (int first = split + team * splits; first < count; first += kBatch * step) {
      Corner corners[kBatch];
      RowTerms row_terms[kBatch];
      float4 blocks[kBatch];
      const float4* parts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        // A batch that passes the end repeats its first block, and stores nothing.
        const bool exists = first + i * step < count;
        const int index = exists ? first + i * step : first;
        const int pair = multiplier_.pair_of(index);
        corners[i] = {task.row_block * block_.task_rows() + 2 * pair,
                      task.first_token + multiplier_.token_of(index), Multiplier::kTokenGap,
                      exists ? task.first_token + task.tokens : 0};
        row_terms[i] = terms.rows[pair];
        parts[i] = partial + (index - split) * kThreads;
        blocks[i] = *parts[i];
      }
#pragma unroll 1
      for (int part = 1; part < step; ++part) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) blocks[i] = add(blocks[i], parts[i][part * team_threads]);
      }
      if (product_.inputs.token_scales != nullptr) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          blocks[i] = scaled_by_tokens(blocks[i], terms, corners[i].token - task.first_token);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        blocks[i] = apply_terms(blocks[i], row_terms[i], kResultScale);
      store_blocks(product_, corners, blocks);
    }
  }

  Block block_;
  const Product& product_;
  const WgmmaSchedule& schedule_;
  Ring& ring_;
  int group_;
  Multiplier multiplier_;
};

}  // namespace sprat::cuda
