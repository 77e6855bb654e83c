#include "checkpoint/json.h"

#include <nlohmann/json.hpp>

#include <cmath>
#include <limits>
#include <optional>
#include <utility>
#include <variant>

#include "checkpoint/json_text.h"
#include "core/text.h"

namespace sprat::checkpoint {
namespace {

/// A part of `Document::characters`.
struct Span {
  uint32_t begin = 0;
  uint32_t size = 0;
};
struct Null {};
struct Object {};
struct List {};
using Value = std::variant<Null, bool, int64_t, double, Span, Object, List>;

/// Strict JSON, in which `null` also stands in for Python's non-finite numbers.
struct StrictText {
  std::string json;
  std::vector<Value> nulls;  ///< What each `null` means, in order.
};

StrictText make_strict(std::string_view json) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  constexpr std::pair<std::string_view, Value> kWords[] = {
      {"null", Null{}},
      {"NaN", std::numeric_limits<double>::quiet_NaN()},
      {"Infinity", kInfinity},
      {"-Infinity", -kInfinity}};
  StrictText strict;
  size_t copied = 0;
  for (size_t at = 0; at < json.size() && strict.nulls.size() <= Json::kMaxValues; ++at) {
    if (json[at] == '"') {
      for (++at; at < json.size() && json[at] != '"'; ++at) at += json[at] == '\\' ? 1 : 0;
      continue;
    }
    for (const auto& [word, value] : kWords) {
      if (json[at] != word[0] || !json.substr(at).starts_with(word)) continue;
      strict.json.append(json.substr(copied, at - copied)).append("null");
      strict.nulls.push_back(value);
      copied = at + word.size();
      at = copied - 1;
      break;
    }
  }
  strict.json.append(json.substr(copied));
  return strict;
}

}  // namespace

/// Values lie in one array in file order, each container ahead of its contents. Unlike the
/// library's own trees, that keeps the order of keys at a linear cost.
struct Json::Node {
  Value value;
  Span key;
  uint32_t parent = 0;
  uint32_t end = 0;  ///< The index after this value and its contents.

  template <class T>
  const T* get() const {
    return std::get_if<T>(&value);
  }
};

struct Json::Document {
  std::string file;
  std::string characters;
  std::vector<Node> nodes;

  std::string_view view(Span span) const { return {characters.data() + span.begin, span.size}; }
};

/// Receives the parser's events.
class Json::Builder {
 public:
  Builder(Document& document, std::vector<Value> nulls, size_t bytes)
      : document_(document), nulls_(std::move(nulls)), bytes_(bytes) {}

  bool null() { return add(nulls_seen_ < nulls_.size() ? nulls_[nulls_seen_++] : Null{}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) {
    return std::in_range<int64_t>(value) ? add(static_cast<int64_t>(value))
                                         : add(static_cast<double>(value));
  }
  bool number_float(double value, const std::string& /*spelling*/) { return add(value); }
  bool string(const std::string& value) { return add(keep(value)); }
  static bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool key(const std::string& name) {
    key_ = keep(name);
    return true;
  }
  bool start_object(size_t /*size*/) { return open(Object{}); }
  bool start_array(size_t /*size*/) { return open(List{}); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(size_t byte, const std::string& /*token*/, const std::exception& error) const {
    if (byte > bytes_ && !open_.empty()) {
      fail("{}: the file is truncated: its JSON ends in the middle", document_.file);
    }
    // Drops the library's error code, and its quotation of bytes that may not be text.
    std::string_view reason = error.what();
    reason = reason.substr(reason.find(' ') + 1);
    reason = reason.substr(0, std::min<size_t>(reason.find("; last read"), 200));
    fail("{}: needed JSON in UTF-8, found a {}", document_.file, reason);
  }

 private:
  Span keep(const std::string& characters) {
    const auto begin = static_cast<uint32_t>(document_.characters.size());
    document_.characters += characters;
    return {begin, static_cast<uint32_t>(characters.size())};
  }

  uint32_t count() const { return static_cast<uint32_t>(document_.nodes.size()); }

  bool add(Value value) {
    if (count() == kMaxValues) {
      fail("{}: found more JSON values than the limit of {}", document_.file, kMaxValues);
    }
    document_.nodes.push_back(
        {value, std::exchange(key_, {}), open_.empty() ? 0 : open_.back(), count() + 1});
    return true;
  }

  bool open(Value container) {
    if (open_.size() == kMaxDepth) {
      fail("{}: found JSON nested deeper than the limit of {}", document_.file, kMaxDepth);
    }
    add(container);
    open_.push_back(count() - 1);
    return true;
  }

  bool close() {
    document_.nodes[open_.back()].end = count();
    open_.pop_back();
    return true;
  }

  Document& document_;
  std::vector<Value> nulls_;
  size_t bytes_;
  size_t nulls_seen_ = 0;
  std::vector<uint32_t> open_;
  Span key_;
};

void Json::check_size(size_t bytes, std::string_view file) {
  if (bytes > kMaxBytes)
    fail("{}: found {} bytes of JSON, over the limit of {}", file, bytes, kMaxBytes);
}

Json Json::parse(std::string_view json, std::string file) {
  check_size(json.size(), file);
  auto document = std::make_shared<Document>();
  document->file = std::move(file);
  StrictText strict = make_strict(json);
  Builder builder(*document, std::move(strict.nulls), strict.json.size());
  nlohmann::json::sax_parse(strict.json, &builder);
  Json root(std::move(document), 0);
  if (!root.is_object()) root.reject("an object");
  return root;
}

Json::Json(std::shared_ptr<const Document> document, uint32_t index, std::string absent_keys)
    : document_(std::move(document)), index_(index), absent_keys_(std::move(absent_keys)) {}

const Json::Node& Json::node() const {
  static constexpr Node kAbsent{};
  return absent_keys_.empty() ? document_->nodes[index_] : kAbsent;
}

Json::operator bool() const { return node().get<Null>() == nullptr; }
bool Json::is_object() const { return node().get<Object>() != nullptr; }
bool Json::is_list() const { return node().get<List>() != nullptr; }
bool Json::is_string() const { return node().get<Span>() != nullptr; }

bool Json::is_empty() const {
  return !*this || ((is_object() || is_list()) && node().end == index_ + 1);
}

Json Json::operator[](std::string_view key) const {
  if (*this && !is_object()) reject("an object");
  std::optional<uint32_t> found;
  size_t keys = 0;
  for (uint32_t child = index_ + 1; child < node().end; child = document_->nodes[child].end) {
    if (document_->view(document_->nodes[child].key) == key) found = child;
    if (++keys > kMaxKeys) fail("{} has more keys than the limit of {}", place(), kMaxKeys);
  }
  if (found) return {document_, *found};
  return {document_, index_, text("{}.{}", absent_keys_, key)};
}

size_t Json::size() const {
  size_t count = 0;
  for (uint32_t child = index_ + 1; child < node().end; child = document_->nodes[child].end)
    ++count;
  return count;
}

std::vector<Json> Json::children() const {
  std::vector<Json> children;
  children.reserve(size());
  for (uint32_t child = index_ + 1; child < node().end; child = document_->nodes[child].end) {
    children.push_back({document_, child});
  }
  return children;
}

std::vector<Json> Json::members() const {
  if (!is_empty() && !is_object()) reject("an object");
  return children();
}

std::vector<Json> Json::items() const {
  return !*this || is_list() ? children() : std::vector{*this};
}

std::string_view Json::key() const { return document_->view(node().key); }

std::string_view Json::string() const {
  if (!is_string()) reject("a string");
  return document_->view(*node().get<Span>());
}

std::string Json::keyword(std::string_view fallback) const {
  std::string word(*this ? string() : fallback);
  for (char& letter : word) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return word;
}

int64_t Json::integer() const {
  if (const auto* value = node().get<int64_t>()) return *value;
  const auto* real = node().get<double>();
  if (real == nullptr || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) {
    reject("an integer");
  }
  return static_cast<int64_t>(*real);
}

double Json::number(double fallback) const {
  if (const auto* value = node().get<int64_t>()) return static_cast<double>(*value);
  if (const auto* value = node().get<double>()) return *value;
  if (*this) reject("a number");
  return fallback;
}

bool Json::boolean(bool fallback) const {
  if (const auto* value = node().get<bool>()) return *value;
  if (*this) reject("true or false");
  return fallback;
}

std::string json_string(std::string_view characters) {
  return nlohmann::json(characters).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string Json::dump() const {
  if (is_object()) {
    JsonMembers members;
    for (const Json& member : children()) members.emplace_back(member.key(), member.dump());
    return json_object(members);
  }
  if (is_list()) {
    std::vector<std::string> items;
    for (const Json& item : children()) items.push_back(item.dump());
    return json_list(items);
  }
  if (is_string()) return json_string(string());
  const auto* real = node().get<double>();
  if (real == nullptr) return *this ? describe() : "null";
  if (std::isnan(*real)) return "NaN";
  if (std::isinf(*real)) return *real > 0 ? "Infinity" : "-Infinity";
  return nlohmann::json(*real).dump();
}

std::string Json::place() const {
  const std::vector<Node>& nodes = document_->nodes;
  std::string path = absent_keys_;
  for (uint32_t index = index_; index != 0; index = nodes[index].parent) {
    const uint32_t parent = nodes[index].parent;
    if (nodes[parent].get<Object>() != nullptr) {
      path.insert(0, text(".{:.200}", document_->view(nodes[index].key)));
      continue;
    }
    int position = 0;
    for (uint32_t item = parent + 1; item != index; item = nodes[item].end) ++position;
    path.insert(0, text("[{}]", position));
  }
  return text("{}: {}", document_->file, path.empty() ? "the content" : path.substr(1));
}

std::string Json::describe() const {
  if (const auto* value = node().get<bool>()) return text("{}", *value);
  if (const auto* value = node().get<int64_t>()) return text("{}", *value);
  if (const auto* value = node().get<double>()) return text("{}", *value);
  if (is_string()) return text("{:.200}", json_string(string()));
  if (is_list()) return text("a list of {}", size());
  if (is_object()) return "an object";
  return absent_keys_.empty() ? "null" : "missing";
}

void Json::reject(std::string_view needed) const {
  fail("{} is {}, needed {}", place(), describe(), needed);
}

}  // namespace sprat::checkpoint
