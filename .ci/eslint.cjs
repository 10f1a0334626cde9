// For the bridge's scripts. A test checks that those in .claude-plugin are the module's.
const globals = { h: "readonly", setTimeout: "readonly", clearTimeout: "readonly" };
const rules = { "no-unused-vars": ["error", { ignoreRestSiblings: true }] };

module.exports = [require("@eslint/js").configs.recommended, { languageOptions: { globals }, rules }];
