// The page's style sheet. A class that names a colour sets --colour, for shapes and legends alike.
#pragma once

namespace pipeshard::explain {

inline constexpr const char* kStyleSheet = R"css(
* { box-sizing: border-box }
body { margin: 0 auto; max-width: 1180px; padding: 24px 16px; background: #f4f6f9; color: #1b2430;
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 22px }
h2 { margin: 0 0 10px; font-size: 16px }
h3 { margin: 18px 0 6px; font-size: 13px }
h2 + h3 { margin-top: 0 }
header p { margin: 2px 0; color: #566274 }
section, .figures div { background: #fff; border: 1px solid #dfe4ec; border-radius: 8px }
section { margin-top: 12px; padding: 14px 18px }
ul { margin: 0; padding-left: 20px }
.hint { margin: 6px 0 0; color: #566274; font-size: 12px }
.scroll { overflow-x: auto }

.figures { display: grid; gap: 12px; margin-top: 14px;
  grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)) }
.figures div { padding: 10px 18px; color: #566274; font-size: 12px }
.figures strong { display: block; color: #1b2430; font-size: 21px }

table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 22px 3px 0; text-align: left; white-space: nowrap }
th { color: #566274; font-weight: normal }
td { border-top: 1px solid #e9edf3 }
.figure { text-align: right }

.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin: 8px 0; font-size: 12px }
.legend i { display: inline-block; width: 11px; height: 11px; margin-right: 5px;
  border-radius: 2px; background: var(--colour); vertical-align: -1px }
.legend i.line { height: 2px; vertical-align: 3px }

.hosts { display: flex; flex-wrap: wrap; gap: 8px; max-height: 420px; overflow-y: auto }
.hosts div { padding: 3px 6px 6px; border: 1px solid #dfe4ec; border-radius: 6px }
.hosts small { display: block; margin-left: 2px; color: #566274 }
.hosts b { display: inline-block; min-width: 30px; margin: 2px; border-radius: 4px;
  background: var(--colour); font-size: 12px; line-height: 30px; text-align: center }
.many b { min-width: 19px; margin: 1px; font-size: 9px; font-weight: normal; line-height: 19px }

svg { display: block; width: 100% }
.timeline svg { min-width: 860px }
.charts { display: grid; gap: 8px; grid-template-columns: repeat(auto-fill, minmax(240px, 1fr)) }
.charts svg { max-width: 320px }
rect, path { fill: var(--colour) }
text { fill: #566274; font-size: 11px; pointer-events: none }
.name { text-anchor: end }
.tick { font-size: 10px; text-anchor: middle }
.caption { fill: #1b2430 }
.number { fill: #10202f; font-size: 10px; text-anchor: middle }
.light { fill: #fff }

.grid { --colour: #e3e8ef } .track, .idle { --colour: #eef1f5 }
.forward { --colour: #8dbcf5 } .forward.later { --colour: #2f6bc0 }
.backward { --colour: #86d3ab } .backward.later { --colour: #1f7f55 }
.weight { --colour: #f8cd7c } .weight.later { --colour: #a96b08 }
.work { --colour: #9aa5b4 } .send { --colour: #8b5fd0 } .sum { --colour: #e0566b }
.weights { --colour: #35568c } .optimizer { --colour: #6f94cc } .gradients { --colour: #b3c9ea }
.other { --colour: #9aa5b4 } .temporary { --colour: #d9dee6 } .activations { --colour: #f3a94e }
.reserved { --colour: #1b2430 } .limit { --colour: #d92d45 }
.mesh0 { --colour: #b9d5f8 } .mesh1 { --colour: #fbd9a5 } .mesh2 { --colour: #b4e4c9 }
.mesh3 { --colour: #dcc8f5 } .mesh4 { --colour: #f8c1c8 } .mesh5 { --colour: #b2e6ea }
.mesh6 { --colour: #e6e6a8 } .mesh7 { --colour: #e2cdbd }
)css";

}  // namespace pipeshard::explain
