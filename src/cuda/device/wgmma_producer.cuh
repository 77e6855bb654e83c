#pragma once

#include "cuda/device/wgmma_recycler.cuh"

namespace sprat::cuda {

/// The warpgroup that moves a block's data: it chooses the tasks, fills the ring, and stores what
/// the consumers leave in it. Its four warps take equal shares, since every instruction of theirs
/// delays a consumer warp on the same scheduler.
template <class Block>
class WgmmaProducer {
 public:
  SPRAT_DEVICE WgmmaProducer(Block block, Ring& ring, const InputMaps& maps)
      : block_(block),
        product_(block.product),
        schedule_(block.schedule),
        ring_(ring),
        maps_(maps),
        warp_(uniform(thread() / kWarpLanes)),
        recycler_(block, ring, warp_) {}

  SPRAT_DEVICE void run() {
    if (schedule_.stores_directly) {
      feed_only_task();
    } else {
      if (product_.groups.most == 0) {
        feed_linear_tasks();
      } else {
        feed_groups();
      }
      announce(0);
      const Ring::Slot last = recycler_.claim(0);
      complete(ring_.filled(last.number), 0);
      recycler_.retire_before(last);
    }
    commit_copies();
    wait_for_copies<0>();
    // A warp that exits does not release the threads that already wait at the cluster's barrier.
    if (schedule_.splits > 1) block_.meet_cluster();
  }

 private:
  static constexpr int kThreads = WgmmaSchedule::kGroupThreads;
  static constexpr int kWarps = kPanelTiles;
  static constexpr int kBoxBytes = WgmmaSchedule::kBoxBytes;
  /// A gather takes this many tokens at a time, eight lanes to a token.
  static constexpr int kPassTokens = kThreads * kPieceBytes / kBoxBytes;
  static constexpr int kWarpTokens = kPassTokens / kPanelTiles;
  static constexpr int kLaneRows = ceil_div(Block::kTokens, kThreads);

  struct Task {
    int tokens;
    int first_token;
    int row_block;
    int64_t image_offset;
  };

  /// A warp's lanes hold the input rows of the tokens that it gathers.
  using InputRows = unsigned[kLaneRows];

  static SPRAT_DEVICE int thread() { return static_cast<int>(threadIdx.x % kThreads); }
  static SPRAT_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }

  /// A tensor copy's box has one size, and is slow where it passes the last token. So the last task
  /// starts early instead, and stores some outputs a second time, with the same bits.
  SPRAT_DEVICE Task linear_task(unsigned index) const {
    const BlockOrder::Position position = schedule_.order.at(index);
    const int tokens = min(schedule_.task_tokens, product_.inputs.tokens);
    return {tokens, min(position.token_block * tokens, product_.inputs.tokens - tokens),
            block_.row_block(position), 0};
  }

  /// Stages of one size need no bookkeeping, so the warps take turns at whole stages. Here and
  /// in any linear layer, the first lap's weights are requested while the previous kernel still
  /// runs.
  SPRAT_DEVICE void feed_only_task() {
    const Task task = linear_task(block_.first_task());
    const int stage_bytes = schedule_.stage_bytes;
    const int width = schedule_.task_tokens;
    const int lap = schedule_.lap_stages;
    const int stages = block_.stages();
    const std::byte* panels[Block::kPanels];
#pragma unroll
    for (int i = 0; i < Block::kPanels; ++i) panels[i] = first_share(task, i);
    const auto copy_panels = [&](Ring::Slot slot) {
      const bool is_leader = is_elected();
#pragma unroll
      for (int i = 0; i < Block::kPanels; ++i) {
        copy_weights(is_leader, i, panels[i] + uint64_t{slot.number} * schedule_.stage_step, slot);
      }
    };
#pragma unroll 1
    for (int stage = warp_; stage < min(lap, stages); stage += kWarps) {
      copy_panels({static_cast<unsigned>(stage), stage * stage_bytes});
    }
    announce(width);
    InputRows rows;
    find_rows(task, nullptr, rows);
    wait_for_previous_kernel();
    const int boxes = block_.teams() * Block::kBoxes;
    bool has_terms = false;
#pragma unroll 1
    for (int stage = warp_, place = warp_;; stage += kWarps, place += kWarps) {
      if (stage >= min(lap, stages) && !has_terms) {
        copy_terms(task, width, rows, schedule_.terms_offset, Ring::kOnlyTask);
        await_copies_at(ring_.terms_barrier());
        complete(ring_.terms_barrier(), 0);
        has_terms = true;
      }
      if (stage >= stages) return;
#pragma unroll 1
      while (place >= lap) place -= lap;
      const Ring::Slot slot{static_cast<unsigned>(stage), place * stage_bytes};
      if (stage >= lap) {
        ring_.wait_until_emptied(stage - lap);
        copy_panels(slot);
      }
      const int chunk = block_.first_chunk() + stage * block_.teams();
      const bool is_leader = is_elected();
#pragma unroll
      for (int box = 0; box < 2 * Block::kBoxes; ++box)
        copy_box(is_leader && box < boxes, maps_.boxes, box, task, chunk, slot, 0, width, false);
      if (block_.has_chunk_scales()) {
        auto* scales = reinterpret_cast<float*>(ring_.at(slot.offset + schedule_.scales_offset));
        const Inputs& inputs = product_.inputs;
#pragma unroll 1
        for (int team = 0; team < block_.teams(); ++team) {
          const float* from =
              inputs.chunk_scales + (int64_t{chunk + team} * inputs.tokens + task.first_token);
#pragma unroll
          for (int first = 0; first < Block::kTokens; first += kWarpLanes) {
            const int token = first + lane();
            copy_float_async_if(token < task.tokens, scales + team * width + token, from + token);
          }
        }
        await_copies_at(ring_.filled(slot.number));
      }
      complete(ring_.filled(slot.number),
               Block::kPanels * schedule_.panel_bytes + boxes * width * kBoxBytes);
    }
  }

  SPRAT_DEVICE void feed_linear_tasks() {
    const int width = schedule_.task_tokens;
    const int stage_bytes = schedule_.stage_bytes;
    // The first warps copy a panel each, and the last ones a box.
    const int box = kWarps - 1 - warp_;
    const int bulk_bytes = panel_bytes() + (box < Block::kBoxes ? width * kBoxBytes : 0);
    int early = min(schedule_.lap_stages, product_.weights.chunks);
#pragma unroll 1
    for (unsigned index = block_.first_task(); index < schedule_.order.count();
         index += block_.task_stride()) {
      const Task task = linear_task(index);
      const std::byte* weights = first_share(task, warp_);
#pragma unroll 1
      for (int stage = 0; stage < early; ++stage, weights += schedule_.stage_step) {
        copy_weights(is_elected(), warp_, weights,
                     {static_cast<unsigned>(stage), stage * stage_bytes});
      }
      InputRows rows;
      find_rows(task, nullptr, rows);
      announce(width);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int chunk = 0; chunk < product_.weights.chunks; ++chunk) {
        const Ring::Slot slot = recycler_.claim(stage_bytes);
        const bool is_leader = is_elected();
        const bool has_box = box < Block::kBoxes;
        if (schedule_.is_paired) agree_on_room(has_box);
        copy_box(is_leader && has_box, maps_.boxes, box, task, chunk, slot,
                 schedule_.is_paired ? Block::split() * width / 2 : 0, width, schedule_.is_paired);
        if (chunk >= early) {
          copy_weights(is_leader, warp_, weights, slot);
          weights += schedule_.stage_step;
        }
        if (block_.has_chunk_scales()) {
          copy_chunk_scales(rows, width, chunk, slot.offset + schedule_.scales_offset);
          await_copies_at(ring_.filled(slot.number));
        }
        complete(ring_.filled(slot.number), bulk_bytes);
      }
      early = 0;
      offer_output_slot(task, width, rows);
    }
  }

  /// From `token` of a task of that width, as many tokens as the tensor map's box has.
  SPRAT_DEVICE void copy_box(bool condition, const CUtensorMap& map, int box, const Task& task,
                             int chunk, Ring::Slot slot, int token, int width, bool to_pair) const {
    copy_box_if(condition,
                ring_.at(slot.offset + schedule_.inputs_offset + (box * width + token) * kBoxBytes),
                &map, chunk * Block::kChunkBytes + box * kBoxBytes, task.first_token + token,
                ring_.filled(slot.number), to_pair);
  }

  /// Offers the stage just claimed to the pair's other block, and waits for its offer. Only a warp
  /// that copies may wait: the other block cannot get a lap of barriers ahead of it.
  SPRAT_DEVICE void agree_on_room(bool copies) {
    arrive_in_block_if(is_elected() && warp_ == kWarps - 1, Block::split() ^ 1,
                       ring_.offered(agreed_stages_));
    if (copies) ring_.wait_until_offered(agreed_stages_);
    ++agreed_stages_;
  }

  /// Each lane looks up one of the block's next tasks, so that they share the divisions and the
  /// latency of the list.
  SPRAT_DEVICE void feed_groups() {
    const Groups& groups = product_.groups;
    BlockOrder order = schedule_.order;
    wait_for_previous_kernel();
    // In bands, the entries that follow the last group would not come last.
    if (order.band_blocks > 1) order.token_blocks = uniform(groups.list[groups.most].token);
    Group group;
    int row_block = 0;
    int place = 0;
#pragma unroll 1
    for (unsigned wave = 0; wave < schedule_.order.count(); ++wave) {
      if (wave % kWarpLanes == 0) {
        const unsigned index = Block::group_task(wave + lane());
        const BlockOrder::Position position =
            index < order.count() ? order.at(index) : BlockOrder::Position{0, groups.most};
        group = groups.list[position.token_block];
        row_block = block_.row_block(position);
        place = product_.places.of(group.expert);
      }
      const auto next = [wave](int value) {
        return __shfl_sync(~0U, value, static_cast<int>(wave));
      };
      const Task task{next(group.slots), next(group.first_slot), next(row_block),
                      next(place) * product_.places.image_bytes};
      if (task.tokens == 0) return;
      if (task.image_offset >= 0) feed_group(task);
    }
  }

  SPRAT_DEVICE void feed_group(const Task& task) {
    const int width = task_width(Block::tile(), task.tokens);
    const int stage_bytes = block_.stage_bytes(width);
    const std::byte* weights = first_share(task, warp_);
    InputRows rows;
    const bool gathers = product_.groups.reads_tokens;
    find_rows(task, gathers ? product_.groups.slot_tokens : nullptr, rows);
    announce(width);
#pragma unroll 1
    for (int chunk = 0; chunk < product_.weights.chunks; ++chunk, weights += schedule_.stage_step) {
      const Ring::Slot slot = recycler_.claim(stage_bytes);
      copy_weights(is_elected(), warp_, weights, slot);
      int bulk_bytes = panel_bytes();
      if (gathers) {
        gather(rows, task.tokens, width, chunk, ring_.at(slot.offset + schedule_.inputs_offset));
      } else {
        bulk_bytes += copy_slots(task, width, chunk, slot);
      }
      if (block_.has_chunk_scales()) {
        copy_chunk_scales(rows, width, chunk, slot.offset + schedule_.scales_offset);
      }
      if (gathers || block_.has_chunk_scales()) await_copies_at(ring_.filled(slot.number));
      complete(ring_.filled(slot.number), bulk_bytes);
    }
    offer_output_slot(task, width, rows);
  }

  /// Each warp takes the tokens of one box, or those that remain in short ones. Returns their
  /// bytes.
  SPRAT_DEVICE int copy_slots(const Task& task, int width, int chunk, Ring::Slot slot) {
    constexpr int kLong = WgmmaSchedule::kGroupBoxTokens;
    constexpr int kShort = WgmmaSchedule::kShortBoxTokens;
    static_assert(kWarps * kLong >= Block::kTokens);
    const int first = (kWarps - 1 - warp_) * kLong;
    const int tokens = min(max((task.tokens + kShort - 1 & -kShort) - first, 0), kLong);
    if (schedule_.is_paired) agree_on_room(tokens > 0);
    const int step = tokens == kLong ? kLong : kShort;
    const CUtensorMap& map = tokens == kLong ? maps_.boxes : maps_.short_boxes;
    const int half = schedule_.is_paired ? Block::split() * step / 2 : 0;
    const bool is_leader = is_elected();
#pragma unroll 1
    for (int token = first; token < first + tokens; token += step) {
#pragma unroll
      for (int box = 0; box < Block::kBoxes; ++box) {
        copy_box(is_leader, map, box, task, chunk, slot, token + half, width, schedule_.is_paired);
      }
    }
    return tokens * Block::kChunkBytes;
  }

  /// Tells the consumers the width of the task that starts with the next slot.
  SPRAT_DEVICE void announce(int width) const {
    if (thread() == 0) ring_.label(ring_.next_number()).tokens = width;
  }

  /// This warp's arrival. Its bulk copies may already have landed.
  SPRAT_DEVICE void complete(uint64_t* barrier, int bulk_bytes) const {
    __syncwarp();
    expect_bytes_if(is_elected(), barrier, bulk_bytes);
  }

  /// Of this warp's panel, if it has one.
  SPRAT_DEVICE int panel_bytes() const {
    return warp_ < Block::kPanels ? schedule_.panel_bytes : 0;
  }

  /// For one of a stage's panels. Past the last panel, that one is repeated and nothing is stored.
  SPRAT_DEVICE const std::byte* first_share(const Task& task, int place) const {
    const Weights& weights = product_.weights;
    const bool is_shared = block_.teams() > 1;
    const unsigned panel = min(is_shared ? task.row_block : task.row_block * Block::kPanels + place,
                               weights.panels - 1);
    const unsigned share = panel * weights.chunks + block_.first_chunk() + (is_shared ? place : 0);
    return weights.tiles + task.image_offset +
           uint64_t{share} * static_cast<unsigned>(schedule_.panel_bytes);
  }

  SPRAT_DEVICE void copy_weights(bool is_leader, int place, const std::byte* share,
                                 Ring::Slot slot) const {
    const auto copy = [&](bool condition, int offset, const std::byte* source, uint32_t size) {
      copy_bulk_if(is_leader && place < Block::kPanels && condition, ring_.at(slot.offset + offset),
                   source, size, ring_.filled(slot.number), schedule_.reads_weights_once);
    };
    if constexpr (Block::kIsTransposed) {
      constexpr int kCodes = Block::kPanelCodeBytes;
      copy(true, block_.codes_offset(place), share, kCodes);
      copy(schedule_.panel_bytes > kCodes, block_.factors_offset(place), share + kCodes,
           schedule_.panel_bytes - kCodes);
    } else {
      copy(true, block_.codes_offset(place), share, schedule_.panel_bytes);
    }
  }

  /// The place in its task of the token whose row this lane holds.
  SPRAT_DEVICE int held_token(int i) const {
    return i * kThreads + lane() / kWarpTokens * kPassTokens + warp_ * kWarpTokens +
           lane() % kWarpTokens;
  }

  /// Places past the task's last token repeat it.
  SPRAT_DEVICE void find_rows(const Task& task, const int32_t* slot_tokens, InputRows& rows) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int slot = task.first_token + min(held_token(i), task.tokens - 1);
      rows[i] = slot_tokens != nullptr ? slot_tokens[slot] : slot;
    }
  }

  /// Copies a chunk of each token into boxes, as a tensor copy would.
  SPRAT_DEVICE void gather(const InputRows& rows, int tokens, int width, int chunk,
                           std::byte* boxes) const {
    constexpr int kBatch = 4;
    constexpr int kPieces = kBoxBytes / kPieceBytes;
    constexpr int kRowPasses = kThreads / kPassTokens;
    const Inputs& inputs = product_.inputs;
    const int token = thread() / kPieces;
    const int column = chunk * Block::kChunkBytes + lane() % kPieces * kPieceBytes;
    const uint32_t to =
        shared_address(boxes) + token * kBoxBytes + (lane() ^ token) % kPieces * kPieceBytes;
    const std::byte* from = inputs.data + column;
    asm("" : "+l"(from));  // Otherwise the two parts are added for each token.
    const auto stride = static_cast<uint32_t>(inputs.stride_bytes);
#pragma unroll
    for (int first = 0; first < Block::kTokens / kPassTokens; first += kBatch) {
      if (first > 0 && first * kPassTokens >= tokens) break;
      const std::byte* sources[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned row = __shfl_sync(~0U, rows[first / kRowPasses],
                                         (first + i) % kRowPasses * kWarpTokens + lane() / kPieces);
        sources[i] = from + uint64_t{row} * stride;
      }
#pragma unroll
      for (int i = 0; i < kBatch * Block::kBoxes; ++i) {
        const int pass_token = (first + i / Block::kBoxes) * kPassTokens;
        const int box = i % Block::kBoxes;
        copy_async_or_zero_if(pass_token < tokens, column + box * kBoxBytes < inputs.row_bytes,
                              to + (box * width + pass_token) * kBoxBytes,
                              sources[i / Block::kBoxes] + box * kBoxBytes);
      }
    }
  }

  SPRAT_DEVICE void copy_chunk_scales(const InputRows& rows, int width, unsigned chunk,
                                      int offset) const {
    const Inputs& inputs = product_.inputs;
    copy_scales(rows, width,
                inputs.chunk_scales + uint64_t{chunk} * static_cast<unsigned>(inputs.tokens),
                reinterpret_cast<float*>(ring_.at(offset)));
  }

  SPRAT_DEVICE void copy_scales(const InputRows& rows, int width, const float* from,
                                float* to) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      copy_float_async_if(held_token(i) < width, to + held_token(i), from + rows[i]);
    }
  }

  /// The terms turn a task's sums into outputs.
  SPRAT_DEVICE void copy_terms(const Task& task, int width, const InputRows& rows, int offset,
                               unsigned label) const {
    std::byte* terms = ring_.at(offset);
    const Weights& weights = product_.weights;
    const int pair = min(task.row_block * block_.task_rows() / 2 + thread(),
                         weights.panels * kPanelRows / 2 - 1);
    copy_async_if(thread() < Block::kRows / 2, shared_address(terms) + thread() * sizeof(RowTerms),
                  weights.row_terms_at(task.image_offset) + pair);
    if (product_.inputs.token_scales != nullptr) {
      copy_scales(rows, width, product_.inputs.token_scales,
                  reinterpret_cast<float*>(terms + block_.output_layout().scales_offset));
    } else if constexpr (size_of(Block::kOperand) == 1 && !Block::kIsTransposed) {
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) {
        if (held_token(i) < width)
          reinterpret_cast<float*>(terms + block_.output_layout().scales_offset)[held_token(i)] = 1;
      }
    }
    if (thread() == 0) ring_.label(label) = {task.tokens, task.first_token, task.row_block, offset};
  }

  SPRAT_DEVICE void offer_output_slot(const Task& task, int width, const InputRows& rows) {
    const Ring::Slot slot = recycler_.claim_for_outputs(block_.output_layout().bytes(width));
    copy_terms(task, width, rows, slot.offset, slot.number);
    await_copies_at(ring_.filled(slot.number));
    complete(ring_.filled(slot.number), 0);
  }

  Block block_;
  const Product& product_;
  const WgmmaSchedule& schedule_;
  Ring& ring_;
  const InputMaps& maps_;
  int warp_;
  unsigned agreed_stages_ = 0;
  WgmmaRecycler<Block> recycler_;
};

}  // namespace sprat::cuda
