#pragma once

#include <array>
#include <mutex>

namespace sprat::cuda {

/// Recent answers of a pure function, since a search for a plan takes as long as several launches.
/// It never allocates, and is safe to use from several threads.
template <class Question, class Answer>
class Memo {
 public:
  /// `question` has a `hash`, and differs from a default one.
  template <class Search>
  Answer get(const Question& question, Search search) const {
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_.at(question.hash() % entries_.size());
    if (entry.question != question) entry = {question, search()};
    return entry.answer;
  }

 private:
  struct Entry {
    Question question;
    Answer answer;
  };

  mutable std::array<Entry, 61> entries_{};
  mutable std::mutex mutex_;
};

}  // namespace sprat::cuda
