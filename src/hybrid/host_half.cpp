#include "hybrid/host_half.h"

#include <chrono>
#include <cstring>
#include <utility>

#include "core/text.h"

namespace sprat::hybrid {
namespace {

/// Every byte of a NaN in bf16 and in fp32.
constexpr int kNanByte = 0xFF;

}  // namespace

HostHalf::HostHalf(std::string name, std::unique_ptr<cpu::ExpertLayer> experts, int64_t hidden,
                   std::span<std::byte> mailbox, std::shared_ptr<Dispatcher> dispatcher,
                   std::shared_ptr<Deferral> deferral)
    : name_(std::move(name)),
      experts_(std::move(experts)),
      hidden_(hidden),
      memory_(mailbox),
      mailbox_(*new (mailbox.data()) Mailbox),
      dispatcher_(std::move(dispatcher)),
      deferral_(std::move(deferral)) {
  dispatcher_->add(*this);
}

HostHalf::~HostHalf() { dispatcher_->remove(*this); }

bool HostHalf::serve() {
  const auto request =
      bits_as<Request>(std::atomic_ref(mailbox_.request).load(std::memory_order_acquire));
  if (request.number == last_number_) return false;
  last_number_ = request.number;
  const auto start = std::chrono::steady_clock::now();
  const Letter letter(std::ssize(memory_), request.tokens, request.top_k, hidden_, request.dtype);
  bool is_answered = false;
  const auto answer = [&](int64_t /*unused*/) {
    std::atomic_ref(mailbox_.answered).store(request.number, std::memory_order_release);
    is_answered = true;
    ++usage_.calls;
    usage_.seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };
  try {
    work(request, letter, answer);
  } catch (...) {
    const std::scoped_lock lock(failure_mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
  if (is_answered) return true;
  std::memset(&memory_[letter.answers], kNanByte, letter.end - letter.answers);
  answer(0);
  return true;
}

void HostHalf::work(Request request, const Letter& letter, Task answer) {
  const int64_t tokens = request.tokens;
  const int64_t top_k = request.top_k;
  std::byte* box = memory_.data();

  // Sorting reads the ids twice, and a GPU that has given up on this call may overwrite them.
  const size_t id_bytes = letter.weights - letter.ids;
  const size_t needed = round_up(experts_->workspace_bytes(tokens, top_k), kAlignment);
  const std::span<std::byte> scratch = dispatcher_->scratch(needed + id_bytes);
  std::memcpy(&scratch[needed], box + letter.ids, id_bytes);

  const Device cpu = Device::cpu();
  deferral_->run(
      *experts_, {box + letter.inputs, request.dtype, tokens, hidden_, cpu, letter.row_stride},
      {{&scratch[needed], DType::I32, tokens, top_k},
       {box + letter.weights, DType::F32, tokens, top_k}},
      {box + letter.answers, letter.answer_type, tokens, hidden_, cpu, letter.row_stride},
      {.workspace = scratch.first(needed), .executor = &dispatcher_->executor()}, request.may_defer,
      answer);
}

void HostHalf::check() {
  const std::scoped_lock lock(failure_mutex_);
  if (const std::exception_ptr failure = std::exchange(failure_, nullptr)) {
    try {
      std::rethrow_exception(failure);
    } catch (const std::exception& cause) {
      fail("{}: an earlier call gave NaN, because its CPU experts failed: {}", name_, cause.what());
    }
  }
  const std::atomic_ref fault(mailbox_.fault);
  if (fault.load(std::memory_order_relaxed) == Fault::None) return;
  fail("{}: an earlier call gave NaN, because {}", name_,
       fault.exchange(Fault::None) == Fault::Timeout
           ? "its CPU experts did not answer in time"
           : "two graphs ran this hybrid layer at once; replay them on one stream");
}

}  // namespace sprat::hybrid
