// A map of bounded size, which forgets what was used least recently. It is not synchronized.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <unordered_map>
#include <utility>

namespace nullskip {

template <class Key, class Value, std::size_t kCapacity, class Hash = std::hash<Key>>
class Lru {
 public:
  using Items = std::list<std::pair<Key, Value>>;

  Lru() = default;
  Lru(Lru&&) noexcept = default;
  Lru& operator=(Lru&&) noexcept = default;

  // Null if the key is absent. Finding counts as a use.
  const Value* find(const Key& key) {
    const auto place = places_.find(key);
    if (place == places_.end()) return nullptr;
    items_.splice(items_.end(), items_, place->second);
    return &place->second->second;
  }

  void put(const Key& key, Value value) {
    Items fresh{{key, std::move(value)}};
    const auto [place, added] = places_.try_emplace(key, fresh.begin());
    if (!added) items_.erase(std::exchange(place->second, fresh.begin()));
    items_.splice(items_.end(), fresh);
    if (items_.size() <= kCapacity) return;
    places_.erase(items_.front().first);
    items_.pop_front();
  }

  // The least recently used comes first.
  [[nodiscard]] const Items& items() const { return items_; }

 private:
  Items items_;
  std::unordered_map<Key, typename Items::iterator, Hash> places_;
};

}  // namespace nullskip
